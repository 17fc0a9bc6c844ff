defmodule Rexla.Compilation do
  @moduledoc false
  # Times the two halves of a compilation, and reports them as `[:rexla, :compilation]`.

  @type measurements :: %{eval_time: integer(), compile_time: integer(), total_time: integer()}

  @doc "`compile` is given what `trace` returns. The times are in microseconds."
  @spec measure(term(), (-> traced), (traced -> compiled)) :: {compiled, measurements()}
        when traced: term(), compiled: term()
  def measure(key, trace, compile) do
    {eval_time, traced} = :timer.tc(trace)
    {compile_time, compiled} = :timer.tc(fn -> compile.(traced) end)
    total_time = eval_time + compile_time
    measurements = %{eval_time: eval_time, compile_time: compile_time, total_time: total_time}
    :telemetry.execute([:rexla, :compilation], measurements, %{key: key})
    {compiled, measurements}
  end
end
