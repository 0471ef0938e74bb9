-- Leases jobs of one list to a worker, and returns {master, jobs left, records}. If there are none
-- for it, it notes that the worker waits. The arguments are a `ClaimRequest` (worker_queue.py), and
-- `turn` counts the worker's claims, so that masters and lanes come first in rotation.
local worker, token, idle, turn = ARGV[2], ARGV[3], ARGV[4] == '1', tonumber(ARGV[5])
local lanes, overserved, batches = words(ARGV[6]), words(ARGV[7]), {}
for family, count in string.gmatch(ARGV[8], '(%x+)=(%d+)') do batches[family] = tonumber(count) end

-- Returns a record's job id, and the size of a batch of its family if the worker takes that ahead.
-- The id has a fixed place in a record (wire/signing.py), and begins with the job's family.
local function identify(record)
  local job = string.match(string.sub(record, 1, 19), '^\148\1\176(%x+)$')
  if job and #job == 16 then return job, batches[string.sub(job, 1, 4)] end
end

-- Leases up to `most` jobs, or fewer if they fill a batch. A job that is not taken ahead goes only
-- to an idle worker, and alone. Tasks that fill under an eighth of a batch are not worth sharing
-- out, and are taken beyond `most`. The further tries are for malformed records.
local function take(master, list, most)
  local records, leases, filled = {}, {}, 0
  for _ = 1, most + 150 do
    local has_room = filled < (#records < most and 0.999 or 0.125)
    local record = has_room and redis.call('LPOP', list)
    if not record then break end
    local job, batch = identify(record)
    local is_due = #records < most and (batch or (idle and filled == 0))
    if not job then
      set_aside(record)
      wake(worker)
    elseif is_due or filled + 1 / (batch or 1) < 0.125 then
      filled = filled + 1 / (batch or 1)
      table.insert(records, record)
      table.insert(leases, job)
      table.insert(leases, worker .. token)
    else
      redis.call('LPUSH', list, record)
      expire_with(master, list)
      break
    end
  end
  if #records == 0 then return nil end
  redis.call('HSET', leases_key(master), unpack(leases))
  redis.call('HDEL', waiting_key(), worker)
  expire_with(master, leases_key(master))
  return {master, redis.call('LLEN', list), records}
end

-- Returns the live masters in rotation, with those last that have had more than their share.
local function masters_in_turn()
  local live, order, is_overserved = live_ids(masters_key()), {}, {}
  for _, master in ipairs(overserved) do is_overserved[master] = true end
  for i = 1, #live do
    local master = live[(i + turn) % #live + 1]
    if not is_overserved[master] then table.insert(order, master) end
  end
  for _, master in ipairs(overserved) do
    if is_alive(masters_key(), master) then table.insert(order, master) end
  end
  return order
end

-- The first list with work decides. Looking further would pass it over again and again.
local function claim()
  for _, master in ipairs(masters_in_turn()) do
    local pinned = pinned_key(master, worker)
    if redis.call('LLEN', pinned) > 0 then return take(master, pinned, batches['0000'] or 1) end
    for i = 1, #lanes do
      local list = lane_key(master, lanes[(i + turn) % #lanes + 1])
      local length = redis.call('LLEN', list)
      if length > 0 then
        local share = length / redis.call('ZCOUNT', workers_key(), '(' .. now, '+inf')
        -- A worker that is still computing leaves the last jobs to whoever becomes free first.
        return take(master, list, idle and math.ceil(share) or math.floor(share))
      end
    end
  end
end

redis.call('DEL', bell_key(worker))
if is_alive(workers_key(), worker) then
  local claimed = claim()
  if claimed then return claimed end
  if not idle or (redis.call('HGET', waiting_key(), worker) or '0') == '0' then
    redis.call('HSET', waiting_key(), worker, idle and now or 0)
  end
  renew(waiting_key())
end
