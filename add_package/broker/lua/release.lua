-- Revokes a worker's leases: those of one token, or else all but that of one job.
local worker, token, kept = ARGV[2], ARGV[3], ARGV[4]

revoke_leases(function(job, lease)
  local has_token = token == '' or lease_token(lease) == token
  return lease_worker(lease) == worker and job ~= kept and has_token
end)
