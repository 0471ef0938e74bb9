-- Hands a job's outcome to its master, if the claim still holds. Returns 1 if so.
local master, job, token, record = ARGV[2], ARGV[3], ARGV[4], ARGV[5]

if not redis.call('ZSCORE', masters_key(), master) then
  redis.call('DEL', inbox_key(master))  -- The result's parts have brought it back.
  return 0
end
if not holds_lease(master, job, token) then return 0 end
redis.call('RPUSH', inbox_key(master), record)
redis.call('HDEL', leases_key(master), job)
renew(inbox_key(master))
return 1
