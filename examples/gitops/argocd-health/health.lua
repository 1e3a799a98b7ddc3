-- Argo CD's health of a Sandbox, a Checkpoint, a SandboxSet or a SandboxVolume.
-- A pause or an expiry is Healthy, because Suspended would hold up later sync waves.

local status = obj.status or {}
local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end

local ready = conditions.Ready
if ready == nil or status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "Waiting for the Emberbox operator" }
end

local message = ready.reason
if ready.message ~= nil and ready.message ~= "" then
  message = message .. ": " .. ready.message
end

if ready.status == "True" then
  return { status = "Healthy", message = message }
elseif conditions.Stalled ~= nil and conditions.Stalled.status == "True" then
  return { status = "Degraded", message = message }
elseif ready.status == "Unknown" then
  return { status = "Unknown", message = message }
end
return { status = "Progressing", message = message }
