-- Renews a supervisor's workers, given as pairs of id and description. An empty one retires it.
-- Returns whether some master's tiles find no free worker.
for i = 2, #ARGV, 2 do
  local worker, description = ARGV[i], ARGV[i + 1]
  if description == '' then
    forget_worker(worker)
    revoke_leases(function(_, lease) return lease_worker(lease) == worker end)
  else
    if not is_alive(workers_key(), worker) then wake(worker) end
    redis.call('HSET', roster_key(), worker, description)
    redis.call('ZADD', workers_key(), now + LEASE_MS, worker)
  end
end
for _, worker in ipairs(redis.call('ZRANGEBYSCORE', workers_key(), '-inf', now)) do
  forget_worker(worker)
end
renew(workers_key(), roster_key(), waiting_key(), statuses_key(), status_times_key())
return redis.call('EXISTS', starving_key())
