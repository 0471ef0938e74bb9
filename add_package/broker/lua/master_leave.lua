-- Frees everything that a master has in Redis. The other arguments are the workers it pinned to.
local master = ARGV[2]

redis.call('ZREM', masters_key(), master)
redis.call('HDEL', budget_key(), master)
redis.call('UNLINK', queue_key(master), leases_key(master), blobs_key(master), live_key(master),
  inbox_key(master))
for i = 3, #ARGV do redis.call('UNLINK', pinned_key(master, ARGV[i])) end
