-- Returns the length of the master's inbox, or -1 if nobody waits for this claim any more.
local master, job, token = ARGV[2], ARGV[3], ARGV[4]

if not (is_alive(masters_key(), master) and holds_lease(master, job, token)) then return -1 end
return redis.call('LLEN', inbox_key(master))
