-- One store call, atomically. The twin of core/algorithms.py and core/step.py, which explain it.
--
-- KEYS     a counter for each charge
-- ARGV[1]  packed: the op, a manual time or -1, the least time to live, then the charges
-- reply    packed: the time, then a reading for each charge
--
-- Redis builds every function and table anew on each call, and that is most of a call's cost. So
-- the charge in hand lives in plain variables, and an algorithm is built only when it is needed.
-- Each is one function: `give` if there is a receipt, else `take`. It returns a new state as
-- `expires, body`, and an empty body deletes the counter.

local pack, unpack = struct.pack, struct.unpack

local args = ARGV[1]
local op, now, least_ttl = unpack('<Bdd', args)
if op == 5 then -- RESET
  for i = 1, #KEYS do redis.call('DEL', KEYS[i]) end
  return pack('<i8', 0)
end
if now < 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The charge in hand, and its counter. `data` is the value's first 1,024 bytes, or nil if it is
-- empty. Its body starts at byte 10, after the format and `expires`.
local key, data, expires, algorithm, buckets, quota, window, capacity, ends

local function build()
  if algorithm == 3 or algorithm == 4 or algorithm == 6 then
    -- Fixed, anchored and calendar windows.
    return function(cost, receipt)
      local used, finish = 0, expires
      if data then
        used = unpack('<I8', data, 10)
      elseif algorithm == 3 then
        finish = now - now % window + window
      elseif algorithm == 4 then
        finish = now + window
      else
        local a, b, c = unpack('<ddd', args, ends)
        finish = a > now and a or b > now and b or c > now and c or now + 86400000
      end
      if receipt then
        if finish ~= receipt then return end
        return finish, used > cost and pack('<I8', used - cost) or ''
      end
      local left = capacity - used
      if cost > left then return finish, left, finish end
      return now, left - cost, finish, finish, pack('<I8', used + cost)
    end
  end

  local floor, max, min, NEVER = math.floor, math.max, math.min, 2 ^ 53

  if algorithm == 5 then
    -- The token bucket.
    return function(cost, receipt)
      local last, debt = now, 0
      if data then last, debt = unpack('<I8I8', data, 10) end
      assert(last < NEVER and debt < NEVER)
      local at, refill = max(now, last), max(quota, 1)
      debt = max(0, debt - (at - last) * refill)
      if receipt then
        debt = debt - min(cost * window, max(0, receipt - at) * refill)
        if debt <= 0 then return 0, '' end
        return at + floor((debt + refill - 1) / refill), pack('<I8I8', at, debt)
      end
      local short = debt - (capacity - cost) * window
      if short <= 0 then debt = debt + cost * window end
      local remaining = capacity - floor((debt + window - 1) / window)
      local full = at + floor((debt + refill - 1) / refill)
      if short > 0 then
        return at + floor((short + refill - 1) / refill), remaining, min(full, expires)
      end
      return now, remaining, full, full, pack('<I8I8', at, debt)
    end
  end

  if algorithm == 2 then
    -- The sliding counter. `counts[1]` is the slice that is leaving.
    local function state(at, length, counts)
      for index = #counts, 1, -1 do
        if counts[index] > 0 then
          local body = pack('<I8' .. string.rep('I8', #counts), at, _G.unpack(counts))
          return (floor(at / length) + index) * length, body
        end
      end
      return 0, ''
    end

    return function(cost, receipt)
      local at, length, counts, room = now, window / buckets, { 0, 0 }, capacity
      for index = 3, buckets + 1 do counts[index] = 0 end
      if data then
        local last, old_buckets = unpack('<I8', data, 10), (#data - 9) / 8 - 2
        assert(last < NEVER and old_buckets >= 1 and old_buckets % 1 == 0)
        at = max(now, last)
        local old_length, gone = floor(window / old_buckets), floor(at / length) - buckets - 1
        for age = 0, old_buckets do
          local count = unpack('<I8', data, #data - 7 - 8 * age)
          if count > 0 then
            local latest = min(last, (floor(last / old_length) - age + 1) * old_length - 1)
            local index = floor(latest / length) - gone
            if index >= 1 then counts[index] = counts[index] + count end
            if index > 1 then room = room - count end
          end
        end
      end
      if receipt then
        local index = floor(receipt / length) - floor(at / length)
        if not counts[index] then return end
        counts[index] = max(0, counts[index] - cost)
        return state(at, length, counts)
      end
      local slice_end = at - at % length + length
      local left = room - floor((counts[1] * (slice_end - at) + length - 1) / length)
      if cost > left then
        local index = 1
        room = room - cost
        while room < 0 do
          index = index + 1
          room = room + counts[index]
        end
        local ready = slice_end + (index - 1) * length - floor(room * length / counts[index])
        return ready, left, (state(at, length, counts))
      end
      counts[#counts] = counts[#counts] + cost
      local finish, body = state(at, length, counts)
      return now, left - cost, max(now, finish), finish, body
    end
  end

  -- The exact log. A long one is never read or written whole, so its head adds `first` and `size`
  -- to Python's: entries before `first` have left, and are dropped once they outnumber the rest.
  return function(cost, receipt)
    local HEAD, ENTRIES, NARROW, WIDE, WRAP = '<BI8I4I4', 26, 4, 16, 2 ^ 32
    local held, width, total, first, size = data or '', NARROW, 0, 0, 0
    local short, newest = #held < 1024, max(now + window, expires)
    if data then
      width, total, first, size = unpack(HEAD, held, 10)
      local length = short and #held or redis.call('STRLEN', key)
      assert(
        (width == NARROW or width == WIDE)
          and total < NEVER and first <= size and length >= ENTRIES + size * width
      )
    end
    local narrow = width == NARROW and cost <= 1 and window < WRAP

    -- Nearly every call adds one hit to a short log with room. That needs none of what follows.
    if short and narrow and cost == 1 and not receipt then
      local oldest = newest
      while first < size do
        local leaves = expires - (expires - unpack('<I4', held, ENTRIES + first * 4 + 1)) % WRAP
        if leaves > now then oldest = leaves break end
        first = first + 1
      end
      local live = size - first + 1
      if live <= capacity then
        local kept = string.sub(held, ENTRIES + first * 4 + 1, ENTRIES + size * 4)
        local body = pack('<BI8I4I4c0I4', NARROW, total + 1, 0, live, kept, newest % WRAP)
        return now, capacity - live, oldest, newest, body
      end
    end

    local function raw(start, stop)
      local from, to = ENTRIES + start * width, ENTRIES + stop * width
      if to <= #held or from >= to then return string.sub(held, from + 1, to) end
      return redis.call('GETRANGE', key, from, to - 1)
    end

    -- When a hit leaves, and the total before it.
    local function entry(index)
      if width == WIDE then return unpack('<I8I8', raw(index, index + 1)) end
      return expires - (expires - unpack('<I4', raw(index, index + 1))) % WRAP, total - size + index
    end

    -- The first entry that leaves after `moment`, or has `sum` before it. Answers lie near the
    -- front, so the search gallops from there.
    local function search(moment, sum)
      local low, high, stride, found_leaves, found_before = first, size, 1, NEVER, total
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

    local function wide(start, less)
      if size - start > 8 then held = redis.call('GET', key) end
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
      if short or first >= cut - first then
        return pack(HEAD, width, total, 0, new_size - first) .. raw(first, cut) .. tail
      end
      return pack(HEAD, width, total, first, new_size), ENTRIES + cut * width, tail
    end

    local oldest, gone
    first, oldest, gone = search(now, NEVER)

    if receipt then
      local after, _, later_total = search(receipt, NEVER)
      for index = after - 1, first, -1 do
        local leaves, before = entry(index)
        if leaves ~= receipt then return end
        if later_total - before == cost then
          if size - first == 1 then return 0, '' end
          local later = width == NARROW and raw(index + 1, size) or wide(index + 1, cost)
          total = total - cost
          return expires, splice(index, later)
        end
        later_total = before
      end
      return
    end

    local left = capacity - (total - gone)
    local reset = first < size and oldest or cost > 0 and newest or now
    if cost > left then return entry(search(NEVER, gone + cost - left) - 1), left, reset end
    if cost == 0 then return now, left, reset end
    local cut, tail = size
    if narrow then
      tail = pack('<I4', newest % WRAP)
    elseif width == WIDE and total < 2 ^ 52 then
      tail = pack('<I8I8', newest, total)
    else
      cut, tail = first, wide(first, gone) .. pack('<I8I8', newest, total - gone)
      width, total = WIDE, total - gone
    end
    total = total + cost
    return now, left - cost, reset, newest, splice(cut, tail)
  end
end

-- Take up the i-th charge, and try it: at its own cost, or at `instead`.
local built, run, held_back
local function try(i, instead)
  local soft, group, cost, receipt, format
  algorithm, soft, group, buckets, quota, window, capacity, cost, receipt, ends =
    unpack('<BBHBddddd', args, 18 + (i - 1) * 69)
  key = KEYS[i]
  data = redis.pcall('GETRANGE', key, '0', '1023') -- of the wrong type, it is an empty table
  if #data >= 10 then format, expires = unpack('<BI8', data) end
  if format ~= 1 or expires <= now or expires >= 2 ^ 53 then data, expires = nil, 0 end

  if algorithm == 7 then -- a penalty
    if data then return soft, group, cost, expires, 0, expires end
    if not (held_back and held_back[group]) then return soft, group, cost, now, 0, now end
    return soft, group, cost, now + window, 0, now + window, now + window, '\0'
  end

  if algorithm ~= built then built, run = algorithm, build() end
  if op == 4 then -- REFUND
    local sound, finish, body, offset, patch = pcall(run, cost, receipt)
    return soft, group, cost, now, 0, now, finish, data and sound and body, offset, patch
  end

  cost = instead or cost
  local hopeless = cost > capacity or capacity == 0
  if hopeless then cost = 0 end
  local sound, ready, remaining, reset, finish, body, offset, patch = pcall(run, cost)
  if not sound then
    data, expires = nil, 0
    ready, remaining, reset, finish, body, offset, patch = run(cost)
  end
  if hopeless then
    ready = 2 ^ 53
  elseif ready > now and ready > expires then
    ready = expires
  end
  return soft, group, cost, ready, remaining, reset, finish, cost > 0 and body, offset, patch
end

-- Each charge is tried on the way down. On the way back up, all is known, and it is made or not.
local refused = op == 2 or op == 3 -- LOOK or REFUSE
local function settle(i)
  local soft, group, cost, ready, remaining, reset, finish, body, offset, patch = try(i)
  local over, receipt, later, _ = ready > now, 0, ''
  if over then
    held_back = held_back or {}
    held_back[group], refused = true, refused or soft == 0
  end
  if i < #KEYS then later = settle(i + 1) end

  if body and not over then
    if refused or (held_back and held_back[group]) then
      _, _, _, ready, remaining, reset, finish, body = try(i, 0)
    else
      receipt = finish
    end
  end
  if body == '' then
    redis.call('DEL', KEYS[i])
  elseif body and op ~= 0 and op ~= 2 then -- not PEEK or LOOK
    local ttl = string.format('%d', finish - now > least_ttl and finish - now or least_ttl)
    local value = pack('<BI8c0', 1, finish, body)
    if offset then
      redis.call('SETRANGE', KEYS[i], offset, patch)
      redis.call('SETRANGE', KEYS[i], '0', value)
      redis.call('PEXPIRE', KEYS[i], ttl)
    else
      redis.call('SET', KEYS[i], value, 'PX', ttl)
    end
    if op == 1 and not over and remaining < cost then _, _, _, ready = try(i) end
  end
  if remaining < 0 then remaining = 0 end
  return pack('<i8i8i8i8i8c0', over and 1 or 0, remaining, reset, ready, receipt, later)
end

local readings = settle(1)
return pack('<i8c0', now, op == 4 and '' or readings)
