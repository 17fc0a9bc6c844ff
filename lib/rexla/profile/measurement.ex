defmodule Rexla.Profile.Measurement do
  @moduledoc false
  # Makes a `Rexla.Profile`. Each call runs a twin of the function's executable that times its
  # launches, so other callers of the function are neither slowed nor counted.

  alias Rexla.{Client, Compat, Explanation, Jit, Native, Options, Profile}
  alias Rexla.Jit.Compiled

  @spec take(function(), [term()], keyword()) :: Profile.t()
  def take(fun, args, opts) do
    {runs, opts} = Keyword.pop(opts, :runs, 5)
    {path, opts} = Keyword.pop(opts, :trace)
    if not is_integer(runs) or runs < 1, do: Options.refuse!(runs, :runs, "an integer from 1 up")
    if not (is_nil(path) or is_binary(path)), do: Options.refuse!(path, :trace, "a path")

    profile = Jit.with_compiled(fun, args, opts, &measure(&1, &2, &3, runs))
    if path, do: File.write!(path, Profile.Trace.encode(profile))
    profile
  end

  defp measure(compiled, args, %{client: client, hooks: hooks}, runs) do
    args = for arg <- args, do: fn -> Compat.kept(arg.()) end
    [_warm_up | calls] = for _ <- 0..runs, do: call(compiled, args, hooks)
    {time, timed} = calls |> List.keysort(0) |> Enum.at(div(runs - 1, 2))
    {totals, spans} = Native.ok!(Native.profile_read(timed))
    summaries = Explanation.new(Compiled.graphs(compiled), client).kernels

    kernels =
      for {{summary, {runs, _} = total}, position} <- Enum.with_index(Enum.zip(summaries, totals)),
          runs > 0,
          do: kernel(summary, position, total)

    %Profile{
      client: client,
      time: time,
      kernel_time: Enum.sum_by(kernels, & &1.time) / 1,
      kernels: Enum.sort_by(kernels, & &1.time, :desc),
      spans: spans
    }
  end

  defp call(%Compiled{executable: executable} = compiled, args, hooks) do
    timed = Native.ok!(Native.profile_start(executable.ref))
    Client.synchronize(executable.client)

    {nanoseconds, :ok} =
      :timer.tc(
        fn ->
          Compiled.run(%{compiled | executable: %{executable | ref: timed}}, args, hooks)

          if executable.client.platform == :host,
            do: :ok,
            else: Client.synchronize(executable.client)
        end,
        :nanosecond
      )

    {nanoseconds / 1000, timed}
  end

  defp kernel(summary, position, {runs, time}) do
    billions_a_second = &if(time > 0, do: &1 * runs / time / 1000, else: 0.0)

    Map.merge(summary, %{
      position: position,
      runs: runs,
      time: time,
      gb_per_s: billions_a_second.(summary.bytes_read + summary.bytes_written),
      gflop_per_s: billions_a_second.(summary.flops)
    })
  end
end
