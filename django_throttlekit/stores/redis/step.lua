-- One store call, atomically. The twin of core/step.py and its algorithms, which explain it.
--
-- KEYS     a counter for each charge
-- ARGV[1]  the call and its charges, as protocol.py packs them
-- reply    the time, the readings, the quotas' balances and the outlines' marks, as protocol.py unpacks them
--
-- NEVER, CEILING and the names of the ops and algorithms are those of core/types.py. protocol.py
-- writes their numbers into this text.
--
-- Redis builds every function and table anew on each call, and that is most of a call's cost. So
-- the charge in hand lives in plain variables, and an algorithm is built only when it is needed.
-- Each is one function. With a receipt it settles, and returns `expires, body`. Else it takes, and
-- returns `ready, remaining, reset, refill, expires, body`, with no `refill` where that is `reset`.
-- An empty body deletes the counter. A sliding one that is given no cost returns its outline.

local pack, unpack = struct.pack, struct.unpack

local args = ARGV[1]
local op, manual, now, least_ttl, first_charge = unpack('<BBI8I8', args)
if op == RESET then
  for i = 1, #KEYS do redis.call('DEL', KEYS[i]) end
  return pack('<I8HH', 0, 0, 0)
end
if manual == 0 then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end

-- The charge in hand, and its counter. `data` is the value's first 1,024 bytes, or nil if it is
-- empty. Its body starts at byte 10, after the format and `expires`. The charge's details lie in
-- `args` from `details` up to `following`, where the next charge starts.
local index, key, data, expires, algorithm, buckets, quota, window, capacity, details, following
-- What the call has found so far. The tables are made when they are first needed.
local balances, unknown, held_back, offended, pending

-- Another program's value reads as empty. Any other error is a `fault`, such as a refusal by an
-- ACL, which the `pcall`s below must not take for a damaged counter.
local fault
local function read(command, ...)
  local reply = redis.pcall(command, key, ...)
  if type(reply) ~= 'table' then return reply end
  if string.find(reply.err, 'WRONGTYPE', 1, true) then return '' end
  fault = reply.err
  error(fault)
end

local function save(key, finish, body, offset, patch)
  if body == '' then return redis.call('DEL', key) end
  local ttl = string.format('%d', finish - now > least_ttl and finish - now or least_ttl)
  local value = pack('<BI8c0', 1, finish, body)
  if not offset then return redis.call('SET', key, value, 'PX', ttl) end
  redis.call('SETRANGE', key, offset, patch)
  redis.call('SETRANGE', key, '0', value)
  redis.call('PEXPIRE', key, ttl)
end

local function build()
  if algorithm == FIXED_WINDOW or algorithm == ANCHORED_WINDOW or algorithm == MARK then
    return function(cost, force, receipt, final)
      local used = data and unpack('<I8', data, 10) or 0
      if receipt then
        if receipt <= now or (final < cost and expires ~= receipt) then return end
        used = math.min(used + final - cost, CEILING)
        local keeps_end = data and (algorithm ~= MARK or expires > receipt)
        return keeps_end and expires or receipt, used > 0 and pack('<I8', used) or ''
      end
      local start = algorithm == FIXED_WINDOW and now - now % window or now
      local finish, left = data and expires or start + window, capacity - used
      if algorithm == MARK and cost > 0 then finish = math.max(finish, now + window) end
      if cost > left and not force then return finish, left, finish end
      return now, left - cost, finish, nil, finish, pack('<I8', math.min(used + cost, CEILING))
    end
  end

  local floor, max, min, DAY, MARKS = math.floor, math.max, math.min, 86400000, 8

  if algorithm == PENALTY then
    return function(offence)
      local last, step = max((following - details) / 8 - 1, 0), 0
      local function length(step)
        if following == details then return window end
        return (unpack('<I8', args, details + 8 * min(step, last)))
      end
      local function serve(began, finish, step)
        local body = pack('<I8I8I8', began, finish, step)
        local ready, expiry = max(finish, now), max(last > 0 and finish + DAY or finish, now + 1)
        return ready, 0, ready, nil, expiry, body
      end
      if data and #data == 33 then
        local began, stored_finish, served = unpack('<I8I8I8', data, 10)
        local finish = min(stored_finish, began + length(served), expires)
        if finish < stored_finish and (now < finish or not offence) then
          return serve(began, finish, served)
        end
        if now < finish then return finish, 0, finish end
        if now < finish + DAY then step = min(served + 1, last) end
      elseif data then
        if expires > now + length(0) then return serve(now, now + length(0), 0) end
        return expires, 0, expires
      end
      if offence then return serve(now, now + length(step), step) end
      return now, 0, now
    end
  end

  if algorithm == CALENDAR then
    local PLAIN, FULL = 49, 65  -- the lengths of a whole value
    -- The balance in hand, and the start of its period.
    local used, granted, generation, returned, withdrawn, past_plan, start

    local function receipt_of() return start + 1 + generation % 999 end

    local function pack_body()
      local body = pack('<I8I8I8I8I8', used, granted, generation, returned, start)
      if granted + withdrawn + past_plan == 0 then return body end
      return body .. pack('<I8I8', withdrawn, past_plan)
    end

    local function unpack_body()
      if not data or (#data ~= PLAIN and #data ~= FULL) then return false end
      used, granted, generation, returned, start = unpack('<I8I8I8I8I8', data, 10)
      withdrawn, past_plan = 0, min(used, granted)
      if #data == FULL then withdrawn, past_plan = unpack('<I8I8', data, PLAIN + 1) end
      return true
    end

    local function charge(cost)
      local covers, raised_by = max(capacity, used - past_plan), unpack('<I8', args, details)
      used = max(0, min(used + cost, CEILING))
      local kept = raised_by > 0 and min(past_plan, used - capacity + raised_by) or 0
      past_plan = max(used - covers, kept, 0)
    end

    local function merge(at)
      local given_used, given_granted, given_generation, given_returned, given_withdrawn,
        given_past_plan = unpack('<I8I8I8I8I8I8', args, at)
      if given_generation > generation then
        used, granted, generation = given_used, given_granted, given_generation
        returned, withdrawn, past_plan = given_returned, given_withdrawn, given_past_plan
      elseif given_generation == generation then
        local covered = max(used - past_plan, given_used - given_past_plan, 0)
        local spent = max(used + returned, given_used + given_returned)
        local added = max(granted + withdrawn, given_granted + given_withdrawn)
        returned, withdrawn = max(returned, given_returned), max(withdrawn, given_withdrawn)
        used, granted = spent - returned, added - withdrawn
        past_plan = max(used - covered, 0)
      end
    end

    -- The present period with the charge's balance merged in, which is stored whatever follows.
    local function open()
      local own_start, own_end, previous_start, next_end, overage, takes_credit, given,
        balance_at = unpack('<I8I8I8I8I8BB', args, details + 8)
      local present, finish, known = own_start, own_end, false
      if now < own_start then
        present, finish = previous_start, own_start
      elseif now >= own_end then
        present, finish = own_end, now < next_end and next_end or now + DAY
      end
      if unpack_body()
        and max(used, granted, generation, returned, withdrawn, past_plan, start) <= CEILING then
        if start > now and start ~= present then present, finish = start, expires end
        known = start == present
      end
      if not known then
        used, granted, generation, returned, withdrawn, past_plan = 0, 0, 0, 0, 0, 0
        start = present
        if data and #data == 17 and expires == finish then
          used = min(unpack('<I8', data, 10), CEILING)
        end
      end
      if given == 1 and (known or not (op == RESTORE and data)) then
        if start == own_start then merge(balance_at) end
        known = known or start == own_start or op ~= RESTORE
      end
      if known and (given == 1 or expires ~= finish) then
        local body = pack_body()
        if data ~= pack('<BI8c0', 1, finish, body) then save(key, finish, body) end
      end
      return finish, known, overage, takes_credit
    end

    return function(cost, force, receipt, final)
      if receipt then
        if not unpack_body() or receipt_of() ~= receipt then return end
        charge(final - cost)
        return expires, pack_body()
      end
      local finish, known, overage, takes_credit = open()
      local most, credit = capacity + overage, granted * takes_credit
      local left = max(capacity - used, -past_plan) + credit + overage
      local fits = force or (cost <= left and most + credit > 0)
      if fits and cost > 0 then charge(cost) end
      balances, unknown = balances or {}, unknown or not known
      balances[index] = pack(
        '<HBI8I8I8I8I8I8', index - 1, known and 0 or 1,
        used, credit, generation, returned, withdrawn * takes_credit, past_plan
      )
      if not fits then return (cost > most or most == 0) and NEVER or finish, left, finish end
      return now, left - cost, finish, nil, finish, pack_body(), nil, nil, receipt_of()
    end
  end

  if algorithm == TOKEN_BUCKET then
    return function(cost, force, receipt, final)
      local LONGEST = 3660 * DAY
      local moment = receipt and final > cost and min(now, receipt) or now
      local last, debt = moment, 0
      if data then last, debt = unpack('<I8I8', data, 10) end
      assert(last < NEVER and debt < NEVER)
      local at, refill = max(moment, last), max(quota, 1)
      debt = max(0, debt - (at - last) * refill)
      local deepest = min(capacity * window + LONGEST * refill, CEILING)
      if receipt and final > cost then
        debt = min(debt + (final - cost) * window, deepest)
        return max(at + floor((debt + refill - 1) / refill), now + window), pack('<I8I8', at, debt)
      elseif receipt then
        if not data or receipt <= now then return end
        debt = debt - min((cost - final) * window, max(0, receipt - at) * refill)
        if debt <= 0 then return 0, '' end
        return at + floor((debt + refill - 1) / refill), pack('<I8I8', at, debt)
      end
      local short = debt - (capacity - cost) * window
      if short <= 0 or force then debt, short = min(debt + cost * window, deepest), 0 end
      local remaining = capacity - floor((debt + window - 1) / window)
      local full, grows = at + floor((debt + refill - 1) / refill), nil
      if max(remaining, 0) < capacity then
        local lacking = debt - (capacity - max(remaining, 0) - 1) * window
        grows = at + floor((lacking + refill - 1) / refill)
      end
      if short > 0 then
        return at + floor((short + refill - 1) / refill), remaining, min(full, expires), grows
      end
      return now, remaining, full, grows, full, pack('<I8I8', at, debt)
    end
  end

  if algorithm == SLIDING_COUNTER then
    -- `counts[1]` is the slice that is leaving.
    local function state(at, length, counts)
      for slice = #counts, 1, -1 do
        if counts[slice] > 0 then
          local body = pack('<I8' .. string.rep('I8', #counts), at, _G.unpack(counts))
          return (floor(at / length) + slice) * length, body
        end
      end
      return 0, ''
    end

    -- The first moment at which a cost fits, given the `room` that it would leave.
    local function fits_at(slice_end, length, counts, room)
      local slice = 1
      while room < 0 do
        slice = slice + 1
        room = room + counts[slice]
      end
      return slice_end + (slice - 1) * length - floor(room * length / counts[slice])
    end

    return function(cost, force, receipt, final)
      local at, length, counts, room = now, window / buckets, { 0, 0 }, capacity
      local most = min(floor(CEILING / length), 1e13)
      for slice = 3, buckets + 1 do counts[slice] = 0 end
      if data then
        local last, old_buckets = unpack('<I8', data, 10), (#data - 9) / 8 - 2
        assert(last < NEVER and old_buckets >= 1 and old_buckets % 1 == 0)
        at = max(now, last)
        local old_length, gone = floor(window / old_buckets), floor(at / length) - buckets - 1
        for age = 0, old_buckets do
          local count = unpack('<I8', data, #data - 7 - 8 * age)
          if count > 0 then
            assert(count < NEVER)
            local latest = min(last, (floor(last / old_length) - age + 1) * old_length - 1)
            local slice = floor(latest / length) - gone
            if slice >= 1 then counts[slice] = counts[slice] + count end
            if slice > 1 then room = room - count end
          end
        end
      end
      if receipt then
        local slice = floor(receipt / length) - floor(at / length)
        if not counts[slice] then return end
        counts[slice] = max(0, min(counts[slice] + final - cost, most))
        return state(at, length, counts)
      end
      local slice_end = at - at % length + length
      local leaving = floor((counts[1] * (slice_end - at) + length - 1) / length)
      local left = room - leaving
      if not cost then
        local used, marks = capacity - left, ''
        for gone = used, 1, -max(floor((used + MARKS - 1) / MARKS), 1) do
          local moment = fits_at(slice_end, length, counts, leaving - gone)
          marks = marks .. pack('<HI8I8', index - 1, moment, gone)
        end
        return marks
      end
      local fits = cost <= left or force
      if fits then
        local count = min(counts[#counts] + cost, most)
        counts[#counts], room, left = count, room + counts[#counts] - count, left - cost
      end
      local wanted = max(left, 0) + 1
      local grows = wanted <= capacity and fits_at(slice_end, length, counts, room - wanted) or nil
      local finish, body = state(at, length, counts)
      if not fits then
        return fits_at(slice_end, length, counts, room - cost), left, finish, grows
      end
      return now, left, max(now, finish), grows, slice_end + window, body
    end
  end

  -- The exact log. A long one is never read or written whole, so its head adds `first` and `size`
  -- to Python's: entries before `first` have left, and are dropped once they outnumber the rest.
  return function(cost, force, receipt, final)
    local HEAD, ENTRIES, NARROW, WIDE, WRAP = '<BI8I4I4', 26, 4, 16, 2 ^ 32
    local held, width, total, first, size = data or '', NARROW, 0, 0, 0
    local short, newest = #held < 1024, max(now + window, expires)
    if data then
      width, total, first, size = unpack(HEAD, held, 10)
      local length = short and #held or read('STRLEN')
      assert(
        (width == NARROW or width == WIDE)
          and total < NEVER and first <= size and length >= ENTRIES + size * width
      )
    end
    local narrow = width == NARROW and (cost == 1 or cost == 0) and window < WRAP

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
        return now, capacity - live, oldest, nil, newest, body
      end
    end

    local function raw(start, stop)
      local from, to = ENTRIES + start * width, ENTRIES + stop * width
      if to <= #held or from >= to then return string.sub(held, from + 1, to) end
      return read('GETRANGE', from, to - 1)
    end

    -- When a hit leaves, and the total before it.
    local function entry(place)
      if width == WIDE then return unpack('<I8I8', raw(place, place + 1)) end
      return expires - (expires - unpack('<I4', raw(place, place + 1))) % WRAP, total - size + place
    end

    -- The first entry that leaves after `moment`, or has `sum` before it. Answers lie near the
    -- front, so the search gallops from there.
    local function search(moment, sum)
      local low, high, stride, found_leaves, found_before = first, size, 1, NEVER, total
      while low < high do
        local place = min(low + stride - 1, floor((low + high) / 2))
        local leaves, before = entry(place)
        if leaves > moment or before >= sum then
          high, found_leaves, found_before = place, leaves, before
        else
          low, stride = place + 1, stride * 4
        end
      end
      return low, found_leaves, found_before
    end

    -- Those entries, wide, with `more` added to their totals.
    local function wide(start, stop, more)
      if stop - start > 8 and #held < ENTRIES + stop * width then held = read('GET') end
      local entries = {}
      for place = start, stop - 1 do
        local leaves, before = entry(place)
        entries[#entries + 1] = pack('<I8I8', leaves, before + more)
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

    if not cost then
      local marks = ''
      for cut = size, first + 1, -max(floor((size - first + MARKS - 1) / MARKS), 1) do
        local leaves, before = entry(cut - 1)
        local after = width == NARROW and before + 1 or total
        if width == WIDE and cut < size then after = select(2, entry(cut)) end
        marks = marks .. pack('<HI8I8', index - 1, leaves, after - gone)
      end
      return marks
    end

    if receipt then
      local more = min(final - cost, max(CEILING - total, 0))
      if receipt <= now or more == 0 then return end
      local after, _, own_total = search(receipt, NEVER)
      local own, later_total = after, own_total
      for place = after - 1, cost > 0 and first or after, -1 do
        local leaves, before = entry(place)
        if leaves ~= receipt then break end
        if later_total - before == cost then
          own, after, own_total = place, place + 1, before
          break
        end
        later_total = before
      end
      if own == after and more < 0 then return end
      if final == 0 and size - first == 1 then return 0, '' end
      local tail
      if final == 0 and width == NARROW then
        tail = raw(after, size)
      else
        tail = (final > 0 and pack('<I8I8', receipt, own_total) or '') .. wide(after, size, more)
        if width == NARROW then own, tail, width = first, wide(first, own, 0) .. tail, WIDE end
      end
      total = total + more
      return max(expires, receipt), splice(own, tail)
    end

    -- When so much of what is live, and of this hit, will have left.
    local function freed_at(amount)
      if gone + amount > total then return newest end
      return (entry(search(NEVER, gone + amount) - 1))
    end

    local left = capacity - (total - gone)
    local reset = first < size and oldest or cost > 0 and newest or now
    local fits = cost <= left or force
    if fits then left = left - cost end
    local grows = left < 0 and capacity > 0 and freed_at(1 - left) or nil
    if not fits then return freed_at(cost - left), left, reset, grows end
    if cost == 0 then return now, left, reset, grows, newest, '' end
    local cut, tail = size
    if narrow then
      tail = pack('<I4', newest % WRAP)
    elseif width == WIDE and total < CEILING then
      tail = pack('<I8I8', newest, total)
    else
      cut, tail = first, wide(first, size, -gone) .. pack('<I8I8', newest, total - gone)
      width, total = WIDE, total - gone
    end
    total = total + cost
    return now, left, reset, grows, newest, splice(cut, tail)
  end
end

-- Take up the i-th charge, which starts at `at` in `args`, and its counter.
local built, run
local function load(i, at)
  local soft, slots, is_pending, group, size, cost, receipt, final, format
  algorithm, soft, slots, is_pending, group, buckets, size, quota, window, capacity, cost, receipt,
    final, details = unpack('<BBBBHBHI8I8I8I8I8I8', args, at)
  index, key, following = i, KEYS[i], details + size
  data = read('GETRANGE', '0', '1023')
  if #data >= 10 then format, expires = unpack('<BI8', data) end
  if format ~= 1 or expires <= now or expires >= NEVER then data, expires = nil, 0 end
  if algorithm ~= built then built, run = algorithm, build() end
  return cost, group, soft == 1, slots == 1, is_pending == 1, receipt, final
end

-- Try the charge in hand. A quota judges for itself what no wait would help, as it may have grants.
local function take(cost, force)
  if algorithm == CALENDAR then return run(cost, force) end
  local hopeless = (cost > capacity or capacity == 0) and not force
  if hopeless then cost = 0 end
  local sound, ready, remaining, reset, refill, finish, body, offset, patch =
    pcall(run, cost, force)
  if not sound then
    if fault then error(fault) end
    data, expires = nil, 0
    ready, remaining, reset, refill, finish, body, offset, patch = run(cost, force)
  end
  -- A lowered rate cannot outlast the state's expiry.
  if refill and refill > expires and not (body and cost > 0) then refill = expires end
  if hopeless then return NEVER, remaining, reset, refill end
  if ready > now and ready > expires then ready = expires end
  return ready, remaining, reset, refill, finish, body, offset, patch
end

-- Each charge is tried on the way down. On the way back up, all is known, and it is made or not.
local refused, marks = nil, ''
local function judge(i, at, last)
  local cost, group, soft, slots, is_pending = load(i, at)
  local penalty, anchors = algorithm == PENALTY, algorithm == ANCHORED_WINDOW and not data
  local limit, ready, remaining, reset, refill, finish, body, offset, patch, made = capacity
  if penalty then
    ready, remaining, reset, refill, finish, body = run(offended and offended[group])
  else
    ready, remaining, reset, refill, finish, body, offset, patch, made = take(cost, op == FORCE)
  end
  local over, only_pending, receipt, later = ready > now, false, 0, ''
  local is_rate = not (penalty or slots or is_pending)
  if 2 * remaining < limit and algorithm <= SLIDING_COUNTER and data and is_rate then
    local sound, outline = pcall(run)
    if fault then error(fault) end
    if sound then marks = marks .. outline end
  end
  if is_pending then
    pending = pending or {}
    pending[group] = capacity - remaining - (body and cost or 0)
  end
  if over then
    held_back = held_back or {}
    held_back[group], refused = true, refused or not soft
    if is_rate then
      local lacking = cost - remaining
      only_pending = ready < NEVER and lacking > 0 and lacking <= (pending and pending[group] or 0)
      offended = offended or {}
      offended[group] = offended[group] or not only_pending
    end
  end
  if i < last then later = judge(i + 1, following, last) end

  if over or penalty then
    if body and (op == HIT or op == REFUSE) and not unknown then save(KEYS[i], finish, body) end
    local PENDING_WAIT = 1000
    if only_pending then ready = math.min(ready, now + PENDING_WAIT) end
  elseif body and (refused or unknown or (held_back and held_back[group])) then
    load(i, at)
    ready, remaining, reset, refill = take(0)
  elseif body and op ~= PEEK then
    receipt = made or finish > 0 and finish or 1
    if cost > 0 or anchors then save(KEYS[i], finish, body, offset, patch) end
    if remaining < cost then
      load(i, at)
      ready = take(cost)
    end
  end
  local used = limit > remaining and limit - remaining or 0
  if remaining < 0 then remaining = 0 end
  return pack(
    '<BI8I8I8I8I8BI8c0', over and 1 or 0, remaining, reset, ready, receipt, refill or reset,
    only_pending and 1 or 0, used, later
  )
end

local readings
if op < SETTLE then
  refused = op == LOOK or op == REFUSE
  readings = judge(1, first_charge, #KEYS)
else
  -- Each charge by itself, so that several may be of one counter.
  if op == FORCE then
    following = first_charge
    for i = 1, #KEYS do
      load(i, following)
      if algorithm == CALENDAR then take(0) end
    end
    if unknown then op = LOOK end
  end

  local function settle(i, at)
    local cost, _, _, _, _, receipt, final = load(i, at)
    if final == cost or receipt == 0 or algorithm == PENALTY then return end
    local sound, finish, body, offset, patch = pcall(run, cost, false, receipt, final)
    if fault then error(fault) end
    if sound and body then save(key, finish, body, offset, patch) end
  end

  local parts = {}
  following = first_charge
  for i = 1, #KEYS do
    if op == SETTLE then
      settle(i, following)
    else
      refused, held_back, offended, pending = op ~= FORCE, nil, nil, nil
      parts[i] = judge(i, following, i)
    end
  end
  readings = table.concat(parts)
end
local quotas = 0
if balances then
  for _, balance in pairs(balances) do readings, quotas = readings .. balance, quotas + 1 end
end
return pack('<I8HHc0c0', now, op == SETTLE and 0 or #KEYS, quotas, readings, marks)
