-- Argo CD's health check for a TrainingJob. It uses no standard library, since Argo CD opens none.
local health = {
  Queued = "Progressing",
  Starting = "Progressing",
  Restarting = "Progressing",
  Running = "Healthy",
  Succeeded = "Healthy",
  Suspended = "Suspended",
  Failed = "Degraded",
}

if obj.status == nil or obj.status.observedGeneration ~= obj.metadata.generation then
  return { status = "Progressing", message = "Waiting for the operator to see this spec" }
end
return { status = health[obj.status.phase] or "Progressing", message = obj.status.message }
