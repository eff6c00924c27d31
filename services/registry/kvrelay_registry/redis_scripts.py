"""The store's Lua scripts. Each takes a table's hash of values and its sorted set of deadlines."""

# Every script starts by dropping what has expired, so no reader sees it and no reaper is needed.
_EXPIRE = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- If Redis has evicted the deadlines, the values get the table's own, which is within a lease.
if redis.call('HLEN', KEYS[1]) > redis.call('ZCARD', KEYS[2]) then
  local left_ms = redis.call('PTTL', KEYS[1])
  for _, key in ipairs(redis.call('HKEYS', KEYS[1])) do
    redis.call('ZADD', KEYS[2], 'NX', now + left_ms, key)
  end
  if left_ms > 0 then redis.call('PEXPIRE', KEYS[2], left_ms) end
end
for _, key in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now)) do
  redis.call('HDEL', KEYS[1], key)
  redis.call('ZREM', KEYS[2], key)
end
"""

ITEMS = _EXPIRE + "return redis.call('HGETALL', KEYS[1])"

# Takes the most values and bytes to read. Returns the table's size, and then the values.
SAMPLE = (
    _EXPIRE
    + """
local found, left_bytes = {redis.call('HLEN', KEYS[1])}, tonumber(ARGV[2])
for _, key in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], now, '+inf', 'LIMIT', 0, ARGV[1])) do
  if left_bytes <= 0 then break end
  local value = redis.call('HGET', KEYS[1], key)
  if value then
    found[#found + 1] = value
    left_bytes = left_bytes - #value
  end
end
return found
"""
)

# Tests that Redis takes writes, and allows the commands that the other scripts use.
# Writes an entry that has already expired, so that nobody sees it even if the script fails midway.
# The first write must be one that takes memory: a full Redis refuses no later one.
CHECK = (
    """
redis.call('ZADD', KEYS[2], 0, '')
redis.call('HSET', KEYS[1], '', '')
redis.call('PEXPIRE', KEYS[2], math.max(redis.call('PTTL', KEYS[1]), 1000))
-- Only a repair needs this command, so try it while the table is small.
if redis.call('HLEN', KEYS[1]) < 100 then redis.call('HKEYS', KEYS[1]) end
"""
    + _EXPIRE
    + "redis.call('PUBLISH', ARGV[1], '')"
)

# Runs a batch of reads and compare-and-sets, and publishes each key that changes.
# Each operation is a key, the expected value, the new value and its life, or 0 for only a read.
# Values are never empty, so the empty string stands for an absent entry. Returns what each found.
OPERATE = (
    _EXPIRE
    + """
local found = {}
for i = 2, #ARGV, 4 do
  local key, expected, new, ttl_ms = ARGV[i], ARGV[i + 1], ARGV[i + 2], tonumber(ARGV[i + 3])
  found[#found + 1] = redis.call('HGET', KEYS[1], key) or ''
  if ttl_ms > 0 and found[#found] == expected then
    if new == '' then
      redis.call('HDEL', KEYS[1], key)
      redis.call('ZREM', KEYS[2], key)
    else
      redis.call('HSET', KEYS[1], key, new)
      redis.call('ZADD', KEYS[2], now + ttl_ms, key)
      -- The table expires with its last entry, so a stopped fleet leaves no key behind.
      if redis.call('PTTL', KEYS[1]) < ttl_ms then
        redis.call('PEXPIRE', KEYS[1], ttl_ms)
        redis.call('PEXPIRE', KEYS[2], ttl_ms)
      end
    end
    if new ~= expected then redis.call('PUBLISH', ARGV[1], key) end
  end
end
return found
"""
)
