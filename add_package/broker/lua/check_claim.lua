-- Returns the length of the master's inbox, or -1 if nobody waits for this claim any more.
-- A silent master may only be asleep, so its job goes on for a while unless others have work.
local master, job, token = ARGV[2], ARGV[3], ARGV[4]
-- With the lease, that makes 30 s: half of the time for which a silent master's keys last.
local GRACE_MS = 20000

expire_with(master, inbox_key(master))
if not holds_lease(master, job, token) then return -1 end
local overdue = now - tonumber(redis.call('ZSCORE', masters_key(), master) or 0)
if overdue > GRACE_MS then return -1 end
if overdue >= 0 then
  for _, other in ipairs(live_ids(masters_key())) do
    if tonumber(redis.call('HGET', budget_key(), other) or 0) > 0 then return -1 end
  end
end
return redis.call('LLEN', inbox_key(master))
