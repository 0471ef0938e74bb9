-- Leases jobs of one list to a worker, and returns {master, jobs left, records}; or notes that it
-- waits. See worker/prefetch.py for `overserved` and `batches`.
local worker, token, idle, turn = ARGV[2], ARGV[3], ARGV[4] == '1', tonumber(ARGV[5])
local lanes, overserved, batches = words(ARGV[6]), words(ARGV[7]), {}
for family, count in string.gmatch(ARGV[8], '(%x+)=(%d+)') do batches[family] = tonumber(count) end

-- The id has a fixed place in a record (wire/signing.py), and begins with the job's family.
local function identify(record)
  local job = string.match(string.sub(record, 1, 19), '^\148\1\176(%x+)$')
  if job and #job == 16 then return job, batches[string.sub(job, 1, 4)] end
end

local function take(master, list, most)
  local records, leases, load = {}, {}, 0
  for _ = 1, most + 100 do
    local record = #records < most and load < 0.999 and redis.call('LPOP', list)
    if not record then break end
    local job, batch = identify(record)
    if not job then
      set_aside(record)
      ring(worker)
    elseif batch or (idle and load == 0) then
      load = load + 1 / (batch or 1)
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

local function masters_in_turn()
  local live, order, owes = alive(masters_key()), {}, {}
  for _, master in ipairs(overserved) do owes[master] = true end
  for i = 1, #live do
    local master = live[(i + turn) % #live + 1]
    if not owes[master] then table.insert(order, master) end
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
    if redis.call('LLEN', pinned) > 0 then return take(master, pinned, 1) end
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
