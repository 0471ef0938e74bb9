-- Hands outcomes to a master, given as job id, token and record, where the claim still holds.
-- Returns the length of its inbox.
local master = ARGV[2]
local inbox = inbox_key(master)

for i = 3, #ARGV, 3 do
  if holds_lease(master, ARGV[i], ARGV[i + 1]) then
    redis.call('RPUSH', inbox, ARGV[i + 2])
    redis.call('HDEL', leases_key(master), ARGV[i])
  end
end
expire_with(master, inbox)
return redis.call('LLEN', inbox)
