-- Keeps LuaJIT in its interpreter's frameless helpers, or in traces that spill registers, call C and exit.
-- It is paced as by pace.h.

local function arithmetic(x)
  for n = 1, 20000 do x = math.floor(x * 1.5 + n) % 8191 end
  return x
end

-- Forty values are live at once, which is more than there are registers.
local names, steps = {}, {}
for i = 1, 40 do
  names[i] = "v" .. i
  steps[i] = ("v%d = v%d * 0.5 + n"):format(i, i % 40 + 1)
end
local all = table.concat(names, ", ")
local spilling = load(([[
  local %s = %s0
  for n = 1, 2000 do %s; v1 = math.sin(v1) end
  return %s
]]):format(all, ("0, "):rep(39), table.concat(steps, "; "), all))

local function gate(line)
  print(line)
  io.stdout:flush()
  io.stdin:read(1)
end

gate("ready")
local deadline = os.clock() + os.getenv("PACE_MS") / 1000
while os.clock() < deadline do
  arithmetic(1)
  spilling()
end
gate("done")
