-- Sets aside a record that a worker has claimed and cannot trust.
local master, job, token, record = ARGV[2], ARGV[3], ARGV[4], ARGV[5]

if holds_lease(master, job, token) then redis.call('HDEL', leases_key(master), job) end
set_aside(record)
