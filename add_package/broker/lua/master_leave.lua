-- Frees everything that a master has in Redis.
local master, lanes, pins, report = ARGV[2], words(ARGV[3]), words(ARGV[4]), ARGV[5]

publish(report)
redis.call('ZREM', masters_key(), master)
redis.call('HDEL', budget_key(), master)
redis.call('UNLINK', leases_key(master), blobs_key(master), live_key(master), inbox_key(master))
for _, lane in ipairs(lanes) do redis.call('UNLINK', lane_key(master, lane)) end
for _, worker in ipairs(pins) do redis.call('UNLINK', pinned_key(master, worker)) end
