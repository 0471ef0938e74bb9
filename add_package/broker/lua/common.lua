-- Only the server's clock is ever read, so the hosts' clocks may differ.
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function renew(...)
  for _, key in ipairs({...}) do redis.call('PEXPIRE', key, EXPIRY_MS) end
end

-- For what workers write: it must not outlast its master. If that has expired, it goes at once.
local function expire_with(master, key)
  local lease_end = tonumber(redis.call('ZSCORE', masters_key(), master) or 0)
  redis.call('PEXPIRE', key, math.max(0, lease_end - LEASE_MS + EXPIRY_MS - now))
end

local function words(text)
  local found = {}
  for word in string.gmatch(text, '%S+') do table.insert(found, word) end
  return found
end

-- `set` is workers_key(), hosts_key() or masters_key().
local function is_alive(set, id)
  return tonumber(redis.call('ZSCORE', set, id) or 0) > now
end

local function alive(set)
  return redis.call('ZRANGEBYSCORE', set, '(' .. now, '+inf')
end

-- A hash as a Lua table.
local function read_hash(key)
  local flat, hash = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do hash[flat[i]] = flat[i + 1] end
  return hash
end

local function ring(worker)
  if redis.call('LLEN', bell_key(worker)) == 0 then
    redis.call('RPUSH', bell_key(worker), 1)
    renew(bell_key(worker))
  end
end

local function ring_waiting()
  for _, worker in ipairs(redis.call('HKEYS', waiting_key())) do ring(worker) end
end

local function forget_worker(worker)
  redis.call('ZREM', workers_key(), worker)
  redis.call('HDEL', roster_key(), worker)
  redis.call('HDEL', waiting_key(), worker)
  redis.call('DEL', bell_key(worker))
end

-- A lease is the worker's id followed by the claim's token, 16 characters each.
local function lease_worker(lease) return string.sub(lease, 1, 16) end
local function lease_token(lease) return string.sub(lease, 17) end

local function holds_lease(master, job, token)
  return lease_token(redis.call('HGET', leases_key(master), job) or '') == token
end

-- Each master then sends those jobs again, and does not hold it against them.
local function revoke_leases(is_chosen)
  for _, master in ipairs(redis.call('ZRANGE', masters_key(), 0, -1)) do
    for job, lease in pairs(read_hash(leases_key(master))) do
      if is_chosen(job, lease) then redis.call('HSET', leases_key(master), job, '') end
    end
  end
end

-- The signed descriptions of the live workers, or of the live hosts.
local function describe_alive(set, roster)
  local listed = {}
  for _, id in ipairs(alive(set)) do
    local description = redis.call('HGET', roster, id)
    if description then table.insert(listed, description) end
  end
  return listed
end

-- With pcall, because no job may fail for the sake of a dashboard.
local function publish(report)
  if report == '' then return end
  redis.pcall('XADD', telemetry_key(), 'MAXLEN', 200, '*', 'record', report)
  renew(telemetry_key())
end

local function set_aside(record)
  redis.call('LPUSH', rejected_key(), string.sub(record, 1, 1024))
  redis.call('LTRIM', rejected_key(), 0, 99)
  renew(rejected_key())
end
