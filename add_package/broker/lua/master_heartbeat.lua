-- Renews a master and its keys, takes jobs back from lost workers, and says what Redis still has.
-- With `recall`, it also empties the master's lists. audit.py explains that, and the mark.
local master, mark, recall = ARGV[2], ARGV[3], ARGV[4] == '1'
local budget, stored, wanted = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local lanes, pins, status, report = words(ARGV[8]), words(ARGV[9]), ARGV[10], ARGV[11]
-- These jobs may not be stolen from the worker that they are pinned to.
local must_wait = {}
for _, job in ipairs(words(ARGV[12])) do must_wait[job] = true end
-- A worker steals a pinned job once it has idled this long. The thief must rebuild the job's state,
-- so a short pause between two jobs must not be enough.
local IDLE_MS = 250

local was_known = redis.call('ZSCORE', masters_key(), master)
redis.call('ZADD', masters_key(), now + LEASE_MS, master)
redis.call('ZREMRANGEBYSCORE', masters_key(), '-inf', now + LEASE_MS - EXPIRY_MS)

-- A lease ends when it is revoked, or when its worker has vanished. '0000' is TILE_FAMILY.
local leased, revoked, vanished, has_our_tile = {}, {}, {}, {}
for job, lease in pairs(read_hash(leases_key(master))) do
  if is_alive(workers_key(), lease_worker(lease)) then
    table.insert(leased, job)
    if string.sub(job, 1, 4) == '0000' then has_our_tile[lease_worker(lease)] = true end
  else
    table.insert(lease == '' and revoked or vanished, job)
    redis.call('HDEL', leases_key(master), job)
  end
end

-- A pinned job moves to the first lane, which every worker serves, once its worker is gone. Unless
-- it must wait, it also moves when that worker is busy with other work while another is idle.
local waiting, idle = read_hash(waiting_key()), 0
for _, since in pairs(waiting) do
  if since ~= '0' and now - since > IDLE_MS then idle = idle + 1 end
end
local queue, queued = lane_key(master, lanes[1]), 0
for _, worker in ipairs(pins) do
  local pinned, gone = pinned_key(master, worker), not is_alive(workers_key(), worker)
  if recall then redis.call('DEL', pinned) end
  local busy = (waiting[worker] or '0') == '0' and not has_our_tile[worker]
  while gone and redis.call('RPOPLPUSH', pinned, queue) do idle = idle - 1 end
  for index = (idle > 0 and busy) and redis.call('LLEN', pinned) - 1 or -1, 0, -1 do
    local record = redis.call('LRANGE', pinned, index, index)[1]
    if not must_wait[string.sub(record, 4, 19)] then
      redis.call('LREM', pinned, -1, record)
      redis.call('LPUSH', queue, record)
      idle = idle - 1
      if idle == 0 then break end
    end
  end
  queued = queued + redis.call('LLEN', pinned)
  renew(pinned)
end

-- Characters 4 to 19 of a record are its job id.
local recalled = {}
for _, lane in ipairs(lanes) do
  while recall do
    local record = redis.call('LPOP', lane_key(master, lane))
    if not record then break end
    table.insert(recalled, string.sub(record, 4, 19))
  end
  queued = queued + redis.call('LLEN', lane_key(master, lane))
  renew(lane_key(master, lane))
end
if queued > 0 then wake_waiting() end

-- The masters that use the budget share it equally, as far as the others have let go of it.
local taken, users = 0, 1
for other, reserved in pairs(read_hash(budget_key())) do
  if not redis.call('ZSCORE', masters_key(), other) then
    redis.call('HDEL', budget_key(), other)
  elseif other ~= master and tonumber(reserved) > 0 then
    taken, users = taken + reserved, users + 1
  end
end
local granted = math.max(0, math.floor(math.min(wanted, budget - taken, budget / users)))
redis.call('HSET', budget_key(), master, math.max(granted, stored, math.min(wanted, 1)))

-- Whatever was committed before this moment is ahead of the mark in the inbox.
redis.call('RPUSH', inbox_key(master), mark)
renew(masters_key(), budget_key(), leases_key(master), blobs_key(master), inbox_key(master))
local has_live = redis.call('PEXPIRE', live_key(master), EXPIRY_MS)
local workers = live_descriptions(workers_key(), roster_key())
publish(master, status, report)
return {was_known and 1 or 0, has_live, granted, queued, now, redis.call('EXISTS', watched_key()),
        leased, revoked, vanished, recalled, workers}
