-- Wakes the workers that are named, or else all that wait.
if not ARGV[2] then wake_waiting() end
for i = 2, #ARGV do
  if is_alive(workers_key(), ARGV[i]) then wake(ARGV[i]) end
end
