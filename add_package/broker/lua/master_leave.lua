-- Frees everything that a master has in Redis, and keeps its last status and report.
local master, lanes, pins = ARGV[2], words(ARGV[3]), words(ARGV[4])

publish(master, ARGV[5], ARGV[6])
redis.call('ZREM', masters_key(), master)
redis.call('HDEL', budget_key(), master)
redis.call('UNLINK', leases_key(master), blobs_key(master), live_key(master), inbox_key(master))
for _, lane in ipairs(lanes) do redis.call('UNLINK', lane_key(master, lane)) end
for _, worker in ipairs(pins) do redis.call('UNLINK', pinned_key(master, worker)) end
