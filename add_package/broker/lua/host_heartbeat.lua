-- Renews a host, or retires it if its description is empty, and appends to its log.
-- Returns the request for it to stop, whether the center is alive, the request to empty its cache,
-- and whether a dashboard is open.
local host, name, description, is_center = ARGV[2], ARGV[3], ARGV[4], ARGV[5] == '1'

for i = 6, #ARGV do redis.call('RPUSH', log_key(name), ARGV[i]) end
redis.call('LTRIM', log_key(name), -1000, -1)
redis.call('HSET', host_roster_key(), host, description)
redis.call('ZADD', hosts_key(), description == '' and 0 or now + LEASE_MS, host)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', hosts_key(), '-inf', now)) do
  redis.call('ZREM', hosts_key(), gone)
  redis.call('HDEL', host_roster_key(), gone)
end
if description == '' then redis.call('DEL', stop_key(host)) end
if is_center then
  redis.call('SET', center_key(), 1, 'PX', LEASE_MS)
  renew(package_key())
end
renew(hosts_key(), host_roster_key(), log_key(name))
return {redis.call('GET', stop_key(host)) or '', redis.call('EXISTS', center_key()),
        redis.call('GET', clear_key(host)) or '', redis.call('EXISTS', watched_key())}
