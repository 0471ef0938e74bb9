-- Registers a host under the name in its description, unless a host has joined that the caller did
-- not see when it chose that name. Returns 1 if it is registered.
local host, description, seen = ARGV[2], ARGV[3], {}
for i = 4, #ARGV do seen[ARGV[i]] = true end

for _, other in ipairs(live_ids(hosts_key())) do
  if not seen[other] then return 0 end
end
redis.call('HSET', host_roster_key(), host, description)
redis.call('ZADD', hosts_key(), now + LEASE_MS, host)
renew(hosts_key(), host_roster_key())
return 1
