-- Hands outcomes to a master, given as job id, token and record, where the claim still holds.
-- Returns the length of its inbox.
local master = ARGV[2]
local inbox = inbox_key(master)

local jobs, held, records = {}, {}, {}
for i = 3, #ARGV, 3 do table.insert(jobs, ARGV[i]) end
for n, lease in ipairs(redis.call('HMGET', leases_key(master), unpack(jobs))) do
  if lease_token(lease or '') == ARGV[3 * n + 1] then
    table.insert(held, jobs[n])
    table.insert(records, ARGV[3 * n + 2])
  end
end
if #held > 0 then
  redis.call('RPUSH', inbox, unpack(records))
  redis.call('HDEL', leases_key(master), unpack(held))
end
expire_with(master, inbox)
return redis.call('LLEN', inbox)
