-- Wakes the worker that is named, or else all that wait.
if not ARGV[2] then
  wake_waiting()
elseif is_alive(workers_key(), ARGV[2]) then
  wake(ARGV[2])
end
