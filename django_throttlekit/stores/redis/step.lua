-- One store call, atomically. The twin of core/algorithms.py and core/step.py, which explain it.
--
-- KEYS     a counter for each charge
-- ARGV[1]  packed: the op, a manual time or -1, the least time to live, then the charges
-- reply    packed: the time, then a reading for each charge
--
-- A charge `c` carries its counter's state: `c.data` is the value's first CHUNK bytes, or nil.
-- `take` and `give` return the new state as `expires, body`; an empty body deletes it.

local call, pack, unpack, sub = redis.call, struct.pack, struct.unpack, string.sub
local floor, max, min = math.floor, math.max, math.min

local FORMAT, BODY, CHUNK, NEVER, WRAP = 1, 10, 1024, 2 ^ 53, 2 ^ 32
local LOG, COUNTER, FIXED, ANCHORED, BUCKET, PENALTY = 1, 2, 3, 4, 5, 7
local REFUND, RESET = 4, 5

local args = ARGV[1]
local op, now, least_ttl, cursor = unpack('<Bi8i4', args)
if op == RESET then
  for i = 1, #KEYS do call('DEL', KEYS[i]) end
  return pack('<i8', 0)
end
if now < 0 then
  local time = call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

local function ceil(a, b) return floor((a + b - 1) / b) end

-- Lua builds every function anew on each call, so each algorithm's are built only when needed.

local function window()
  local function window_end(c)
    if c.algorithm == FIXED then return now - now % c.window + c.window end
    if c.algorithm == ANCHORED then return now + c.window end
    for i = 0, 2 do
      local finish = unpack('<i8', args, c.ends + 8 * i)
      if finish > now then return finish end
    end
    return now + 86400000
  end

  local function take(c, cost)
    local used = c.data and unpack('<I8', c.data, BODY) or 0
    local finish = c.data and c.expires or window_end(c)
    local left = c.capacity - used
    if cost > left then return finish, left, finish end
    return now, left - cost, finish, finish, pack('<I8', used + cost)
  end

  local function give(c)
    if c.expires ~= c.receipt then return end
    local used = unpack('<I8', c.data, BODY) - c.cost
    return c.expires, used > 0 and pack('<I8', used) or ''
  end

  return take, give
end

local function bucket()
  local function debt_of(c)
    local last, debt = now, 0
    if c.data then last, debt = unpack('<I8I8', c.data, BODY) end
    assert(last < NEVER and debt < NEVER)
    local at, refill = max(now, last), max(c.quota, 1)
    return at, max(0, debt - (at - last) * refill), refill
  end

  local function take(c, cost)
    local at, debt, refill = debt_of(c)
    local short = debt - (c.capacity - cost) * c.window
    if short <= 0 then debt = debt + cost * c.window end
    local remaining, full = c.capacity - ceil(debt, c.window), at + ceil(debt, refill)
    if short > 0 then return at + ceil(short, refill), remaining, min(full, c.expires) end
    return now, remaining, full, full, pack('<I8I8', at, debt)
  end

  local function give(c)
    local at, debt, refill = debt_of(c)
    debt = debt - min(c.cost * c.window, max(0, c.receipt - at) * refill)
    if debt <= 0 then return 0, '' end
    return at + ceil(debt, refill), pack('<I8I8', at, debt)
  end

  return take, give
end

local function counter()
  local function slices(c)
    local length, counts = c.window / c.buckets, {}
    for index = 0, c.buckets do counts[index] = 0 end
    if not c.data then return now, length, counts end
    local last, old_buckets = unpack('<I8', c.data, BODY), (#c.data - BODY + 1) / 8 - 2
    assert(last < NEVER and old_buckets >= 1 and old_buckets % 1 == 0)
    local at, old_length = max(now, last), floor(c.window / old_buckets)
    local leaving = floor(at / length) - c.buckets
    for age = 0, old_buckets do
      local count = unpack('<I8', c.data, #c.data - 7 - 8 * age)
      if count > 0 then
        local latest = min(last, (floor(last / old_length) - age + 1) * old_length - 1)
        local index = floor(latest / length) - leaving
        if index >= 0 then counts[index] = counts[index] + count end
      end
    end
    return at, length, counts
  end

  local function state(at, length, counts)
    for index = #counts, 0, -1 do
      if counts[index] > 0 then
        local body = pack('<' .. string.rep('I8', #counts + 2), at, _G.unpack(counts, 0))
        return (floor(at / length) + index + 1) * length, body
      end
    end
    return 0, ''
  end

  local function take(c, cost)
    local at, length, counts = slices(c)
    local slice_end, room = at - at % length + length, c.capacity
    for index = 1, c.buckets do room = room - counts[index] end
    local left = room - ceil(counts[0] * (slice_end - at), length)
    if cost > left then
      local index = 0
      room = room - cost
      while room < 0 do
        index = index + 1
        room = room + counts[index]
      end
      local ready = slice_end + index * length - floor(room * length / counts[index])
      return ready, left, (state(at, length, counts))
    end
    counts[c.buckets] = counts[c.buckets] + cost
    local expires, body = state(at, length, counts)
    return now, left - cost, max(now, expires), expires, body
  end

  local function give(c)
    local at, length, counts = slices(c)
    local index = floor(c.receipt / length) - floor(at / length) - 1
    if not counts[index] then return end
    counts[index] = max(0, counts[index] - c.cost)
    return state(at, length, counts)
  end

  return take, give
end

-- A long log is never read or written whole. Its head adds `first` and `size` to Python's: the
-- entries before `first` have left, and are dropped once they outnumber the rest.
local function log()
  local HEAD, ENTRIES, NARROW, WIDE = '<BI8I4I4', BODY + 16, 4, 16
  local key, data, expires, width, total, first, size

  local function raw(start, stop)
    local from, to = ENTRIES + start * width, ENTRIES + stop * width
    if to <= #data or from >= to then return sub(data, from + 1, to) end
    return call('GETRANGE', key, from, to - 1)
  end

  -- When a hit leaves, and the total before it.
  local function entry(index)
    if index == size then return NEVER, total end
    if width == WIDE then return unpack('<I8I8', raw(index, index + 1)) end
    return expires - (expires - unpack('<I4', raw(index, index + 1))) % WRAP, total - size + index
  end

  -- The first entry that leaves after `moment` or has `sum` before it. Answers lie near the
  -- front, so the search gallops from there.
  local function search(moment, sum)
    local low, high, stride = first, size, 1
    local found_leaves, found_before = NEVER, total
    while low < high do
      local index = min(low + stride - 1, floor((low + high) / 2))
      local leaves, before = entry(index)
      if leaves > moment or before >= sum then
        high, found_leaves, found_before = index, leaves, before
      else
        low, stride = index + 1, stride * 4
      end
    end
    return low, found_leaves, found_before
  end

  local function open(c)
    key, data, expires = c.key, c.data or '', c.expires
    width, total, first, size = NARROW, 0, 0, 0
    if c.data then
      width, total, first, size = unpack(HEAD, data, BODY)
      local length = #data < CHUNK and #data or call('STRLEN', key)
      assert(width == NARROW or width == WIDE)
      assert(total < NEVER and first <= size and length >= ENTRIES + size * width)
    end
    local leaves, gone
    first, leaves, gone = search(now, NEVER)
    return leaves, gone
  end

  local function wide(start, less)
    if size - start > 8 then data = call('GET', key) end
    local entries = {}
    for index = start, size - 1 do
      local leaves, before = entry(index)
      entries[#entries + 1] = pack('<I8I8', leaves, before - less)
    end
    return table.concat(entries)
  end

  -- The live entries up to `cut`, then `tail`: a whole body, or a head and a patch to write.
  local function splice(cut, tail)
    local new_size = cut + #tail / width
    if #data < CHUNK or first >= cut - first then
      return pack(HEAD, width, total, 0, new_size - first) .. raw(first, cut) .. tail
    end
    return pack(HEAD, width, total, first, new_size), ENTRIES + cut * width, tail
  end

  local function take(c, cost)
    local oldest, gone = open(c)
    local left, leaves = c.capacity - (total - gone), max(now + c.window, expires)
    local reset = first < size and oldest or cost > 0 and leaves or now
    if cost > left then return entry(search(NEVER, gone + cost - left) - 1), left, reset end
    local cut, tail = size
    if width == NARROW and cost <= 1 and c.window < WRAP then
      tail = pack('<I4', leaves % WRAP)
    elseif width == WIDE and total < 2 ^ 52 then
      tail = pack('<I8I8', leaves, total)
    else
      cut, tail = first, wide(first, gone) .. pack('<I8I8', leaves, total - gone)
      width, total = WIDE, total - gone
    end
    total = total + cost
    return now, left - cost, reset, leaves, splice(cut, tail)
  end

  local function give(c)
    open(c)
    local after, _, later_total = search(c.receipt, NEVER)
    for index = after - 1, first, -1 do
      local leaves, before = entry(index)
      if leaves ~= c.receipt then return end
      if later_total - before == c.cost then
        if size - first == 1 then return 0, '' end
        local later = width == NARROW and raw(index + 1, size) or wide(index + 1, c.cost)
        total = total - c.cost
        return expires, splice(index, later)
      end
      later_total = before
    end
  end

  return take, give
end

local built, built_take, built_give
local function algorithm(c)
  local a = c.algorithm
  local build = a == LOG and log or a == BUCKET and bucket or a == COUNTER and counter or window
  if build ~= built then built, built_take, built_give = build, build() end
  return built_take, built_give
end

local function read(c)
  local data = redis.pcall('GETRANGE', c.key, '0', '1023')
  c.data, c.expires = nil, 0
  if type(data) == 'string' and #data >= BODY then
    local format, expires = unpack('<BI8', data)
    if format == FORMAT and now < expires and expires < NEVER then
      c.data, c.expires = data, expires
    end
  end
end

local function write(c, expires, body, offset, patch)
  if body == '' then return call('DEL', c.key) end
  local ttl = string.format('%d', max(expires - now, least_ttl))
  local value = pack('<BI8', FORMAT, expires) .. body
  if not offset then return call('SET', c.key, value, 'PX', ttl) end
  call('SETRANGE', c.key, offset, patch)
  call('SETRANGE', c.key, '0', value)
  call('PEXPIRE', c.key, ttl)
end

local function take(c, cost)
  local hopeless = cost > c.capacity or c.capacity == 0
  if hopeless then cost = 0 end
  local run = algorithm(c)
  local sound, ready, remaining, reset, expires, body, offset, patch = pcall(run, c, cost)
  if not sound then
    c.data, c.expires = nil, 0
    ready, remaining, reset, expires, body, offset, patch = run(c, cost)
  end
  if hopeless then
    ready = NEVER
  elseif not body then
    ready = min(ready, c.expires)
  end
  if cost == 0 then return ready, remaining, reset end
  return ready, remaining, reset, expires, body, offset, patch
end

local function penalty(c, over)
  if c.data then return c.expires, 0, c.expires end
  if over then return now + c.window, 0, now + c.window, now + c.window, '\0' end
  return now, 0, now
end

local charges, held_back, refused, writing = {}, {}, op >= 2, op % 2 == 1
for i = 1, #KEYS do
  local a, soft, group, buckets, quota, length, capacity, cost, receipt, ends =
    unpack('<BBHBddddd', args, cursor)
  cursor = ends + 24
  local c = {
    key = KEYS[i], algorithm = a, group = group, buckets = buckets, quota = quota, window = length,
    capacity = capacity, cost = cost, receipt = receipt, ends = ends, data = false, expires = 0,
  }
  read(c)
  if op == REFUND then
    local _, give = algorithm(c)
    local sound, expires, body, offset, patch = pcall(give, c)
    if c.data and sound and body then write(c, expires, body, offset, patch) end
  else
    c.tried = a == PENALTY and { penalty(c, held_back[group]) } or { take(c, cost) }
    charges[i] = c
    if c.tried[1] > now then held_back[group], refused = true, refused or soft == 0 end
  end
end

local reply = pack('<i8', now)
for i = 1, #charges do
  local c = charges[i]
  local ready, remaining, reset, expires, body, offset, patch = _G.unpack(c.tried, 1, 7)
  local over, receipt = ready > now, 0
  if body and not over then
    if refused or held_back[c.group] then
      ready, remaining, reset, expires, body = take(c, 0)
    else
      receipt = expires
    end
  end
  if body and writing then
    write(c, expires, body, offset, patch)
    if not over and remaining < c.cost then
      read(c)
      ready = take(c, c.cost)
    end
  end
  reply = reply .. pack('<i8i8i8i8i8', over and 1 or 0, max(remaining, 0), reset, ready, receipt)
end
return reply
