-- Has the masters send reports for a while. Returns all that a dashboard shows: the time, the
-- hosts, the workers, each master with the workers that hold its jobs, and the new reports and
-- statuses.
local last_report, last_time = ARGV[2], ARGV[3]

redis.call('SET', watched_key(), 1, 'PX', WATCH_MS)
local masters = {}
for _, master in ipairs(live_ids(masters_key())) do
  local holders = {}
  for _, lease in ipairs(redis.call('HVALS', leases_key(master))) do
    if lease ~= '' then table.insert(holders, lease_worker(lease)) end
  end
  table.insert(masters, {master, holders})
end
local reports = redis.pcall('XRANGE', telemetry_key(), '(' .. last_report, '+')
local statuses = {}
for _, master in ipairs(redis.pcall('ZRANGEBYSCORE', status_times_key(), last_time, '+inf')) do
  local status = redis.pcall('HGET', statuses_key(), master)
  if type(status) == 'string' then table.insert(statuses, status) end
end
local hosts = live_descriptions(hosts_key(), host_roster_key())
local workers = live_descriptions(workers_key(), roster_key())
return {now, hosts, workers, masters, reports.err and {} or reports, statuses}
