-- Leases one job to a worker, and returns {master, job id, record}; or notes that it waits.
local worker, token, idle, turn = ARGV[2], ARGV[3], ARGV[4] == '1', tonumber(ARGV[5])

local function take(master, list)
  for _ = 1, 100 do
    local record = redis.call('LPOP', list)
    if not record then return nil end
    -- The id has a fixed place in a record: see wire/signing.py.
    local job = string.match(string.sub(record, 1, 19), '^\148\1\176(%x+)$')
    if job and #job == 16 then
      redis.call('HSET', leases_key(master), job, worker .. token)
      redis.call('HDEL', waiting_key(), worker)
      renew(leases_key(master))
      return {master, job, record}
    end
    set_aside(record)
  end
  ring(worker)
end

redis.call('DEL', bell_key(worker))
if is_alive(workers_key(), worker) then
  local masters = alive(masters_key())
  local function in_turn(i) return masters[(i + turn) % #masters + 1] end
  for i = 1, #masters do
    local claimed = take(in_turn(i), pinned_key(in_turn(i), worker))
    if claimed then return claimed end
  end
  -- A worker that is still computing leaves the last jobs to whoever becomes free first.
  local enough = idle and 1 or redis.call('ZCOUNT', workers_key(), '(' .. now, '+inf')
  for i = 1, #masters do
    if redis.call('LLEN', queue_key(in_turn(i))) >= enough then
      local claimed = take(in_turn(i), queue_key(in_turn(i)))
      if claimed then return claimed end
    end
  end
  if not idle or (redis.call('HGET', waiting_key(), worker) or '0') == '0' then
    redis.call('HSET', waiting_key(), worker, idle and now or 0)
  end
  renew(waiting_key())
end
