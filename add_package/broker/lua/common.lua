-- The helpers that every script begins with. lua_scripts.py adds the times and a function for each
-- key, and ARGV[1] is the cluster's key prefix.

-- Only the server's clock is ever read, so the hosts' clocks may differ.
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Makes keys last for another EXPIRY_MS.
local function renew(...)
  for _, key in ipairs({...}) do redis.call('PEXPIRE', key, EXPIRY_MS) end
end

-- Makes a key that a worker writes expire with its master's keys, or at once if those have.
local function expire_with(master, key)
  local lease_end = tonumber(redis.call('ZSCORE', masters_key(), master) or 0)
  redis.call('PEXPIRE', key, math.max(0, lease_end - LEASE_MS + EXPIRY_MS - now))
end

local function words(text)
  local found = {}
  for word in string.gmatch(text, '%S+') do table.insert(found, word) end
  return found
end

-- Says whether a lease holds. `set` is workers_key(), hosts_key() or masters_key().
local function is_alive(set, id)
  return tonumber(redis.call('ZSCORE', set, id) or 0) > now
end

local function live_ids(set)
  return redis.call('ZRANGEBYSCORE', set, '(' .. now, '+inf')
end

-- Returns a hash as a Lua table.
local function read_hash(key)
  local flat, hash = redis.call('HGETALL', key), {}
  for i = 1, #flat, 2 do hash[flat[i]] = flat[i + 1] end
  return hash
end

-- Ends the BLPOP of a worker that waits for work.
local function wake(worker)
  if redis.call('LLEN', bell_key(worker)) == 0 then
    redis.call('RPUSH', bell_key(worker), 1)
    renew(bell_key(worker))
  end
end

local function wake_waiting()
  for _, worker in ipairs(redis.call('HKEYS', waiting_key())) do wake(worker) end
end

local function forget_worker(worker)
  redis.call('ZREM', workers_key(), worker)
  redis.call('HDEL', roster_key(), worker)
  redis.call('HDEL', waiting_key(), worker)
  redis.call('DEL', bell_key(worker), borders_key(worker))
end

-- A lease is the worker's id followed by the claim's token, 16 characters each.
local function lease_worker(lease) return string.sub(lease, 1, 16) end
local function lease_token(lease) return string.sub(lease, 17) end

local function holds_lease(master, job, token)
  return lease_token(redis.call('HGET', leases_key(master), job) or '') == token
end

-- Revokes the chosen leases. Each master then sends those jobs again, and counts no crash for them.
local function revoke_leases(is_chosen)
  for _, master in ipairs(redis.call('ZRANGE', masters_key(), 0, -1)) do
    for job, lease in pairs(read_hash(leases_key(master))) do
      if is_chosen(job, lease) then redis.call('HSET', leases_key(master), job, '') end
    end
  end
end

-- Returns the signed descriptions of the live workers, or of the live hosts.
local function live_descriptions(set, roster)
  local listed = {}
  for _, id in ipairs(live_ids(set)) do
    local description = redis.call('HGET', roster, id)
    if description then table.insert(listed, description) end
  end
  return listed
end

-- Keeps a master's status, and adds its report to the stream. Either may be empty. This uses pcall:
-- no job may fail for the sake of a dashboard.
local MAX_STATUSES = 64
local function publish(master, status, report)
  if report ~= '' then redis.pcall('XADD', telemetry_key(), 'MAXLEN', 200, '*', 'record', report) end
  if status ~= '' then
    redis.pcall('HSET', statuses_key(), master, status)
    redis.pcall('ZADD', status_times_key(), now, master)
    for _, old in ipairs(redis.pcall('ZRANGE', status_times_key(), 0, -MAX_STATUSES - 1)) do
      redis.pcall('ZREM', status_times_key(), old)
      redis.pcall('HDEL', statuses_key(), old)
    end
    renew(statuses_key(), status_times_key())
  end
  if report ~= '' then renew(telemetry_key()) end
end

-- Keeps the head of a malformed record, for whoever looks into it.
local function set_aside(record)
  redis.call('LPUSH', rejected_key(), string.sub(record, 1, 1024))
  redis.call('LTRIM', rejected_key(), 0, 99)
  renew(rejected_key())
end
