-- Sends the requests in a folder in turn, and counts answers that are none of the known good ones.

local threads = {}
local requests, good, turn = {}, {}, 0
wrong = 0

local function read(path)
  local file = assert(io.open(path, "rb"))
  local content = file:read("*a")
  file:close()
  return content
end

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  for index = 1, tonumber(args[2]) do
    requests[index] = read(args[1] .. "/request" .. index)
    good[read(args[1] .. "/answer" .. index)] = true
  end
end

function request()
  turn = turn % #requests + 1
  return requests[turn]
end

function response(status, headers, body)
  if status ~= 200 or not good[body] then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  local failed = threads[1]:get("wrong") + errors.connect + errors.read + errors.write
  print(string.format(
    '{"rate": %f, "median": %f, "p99": %f, "slowest": %f, "failed": %d}',
    summary.requests / summary.duration * 1e6,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000, latency.max / 1000, failed))
end
