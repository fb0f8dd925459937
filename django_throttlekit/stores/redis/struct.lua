-- Redis gives scripts a `struct` library, and fakeredis does not. This supplies the part that
-- step.lua uses: unsigned little-endian integers (B, H, I4 and I8), and whole strings (c0).
local struct = rawget(_G, 'struct') or (function()
  local function sizes(format)
    local fields = string.gmatch(format, '(%a)(%d?)')
    return function()
      local letter, digit = fields()
      if letter then return letter == 'B' and 1 or letter == 'H' and 2 or tonumber(digit) end
    end
  end

  local function pack(format, ...)
    local values, parts, index = { ... }, {}, 0
    for size in sizes(format) do
      index = index + 1
      local value = values[index]
      if size == 0 then parts[#parts + 1] = value end
      for _ = 1, size do
        parts[#parts + 1] = string.char(value % 256)
        value = math.floor(value / 256)
      end
    end
    return table.concat(parts)
  end

  local function unpack(format, data, at)
    local values = {}
    at = at or 1
    for size in sizes(format) do
      local value = 0
      for place = at + size - 1, at, -1 do value = value * 256 + string.byte(data, place) end
      values[#values + 1], at = value, at + size
    end
    values[#values + 1] = at
    return _G.unpack(values)
  end

  return { pack = pack, unpack = unpack }
end)()

