-- For wrk: posts the lines of a file in turn, and prints its counts as JSON.
local requests, turn = {}, 0

function init(args)
    for body in io.lines(args[1]) do
        requests[#requests + 1] = wrk.format("POST", nil, nil, body)
    end
end

function request()
    turn = turn % #requests + 1
    return requests[turn]
end

function done(summary, latency)
    local errors = summary.errors
    print(string.format(
        '{"requests": %d, "bytes": %d, "errors": %d, "median_us": %d}',
        summary.requests,
        summary.bytes,
        errors.connect + errors.read + errors.write + errors.status + errors.timeout,
        latency:percentile(50)
    ))
end
