-- Voids a claim, known only by its token. The master's audit then finds the job missing.
local token, malformed_record = ARGV[2], ARGV[3]

for _, master in ipairs(redis.call('ZRANGE', masters_key(), 0, -1)) do
  for job, lease in pairs(read_hash(leases_key(master))) do
    if lease_token(lease) == token then redis.call('HDEL', leases_key(master), job) end
  end
end
if malformed_record then set_aside(malformed_record) end
