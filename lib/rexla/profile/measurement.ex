defmodule Rexla.Profile.Measurement do
  @moduledoc false
  # Takes a profile. Each call of a function runs a twin of its executable, so other callers are
  # neither slowed nor counted. A block counts every run in the VM.

  alias Rexla.{Client, Compat, Jit, Options, Profile, Recording}
  alias Rexla.Jit.{Compiled, Sharded}
  alias Rexla.Profile.Summary

  @spec of_function(function(), [term()], keyword()) :: Profile.t()
  def of_function(fun, args, opts) do
    Enum.each(opts, &Options.no_near_miss!(&1, [:runs, :trace], "Rexla.profile/3"))
    {runs, opts} = Keyword.pop(opts, :runs, 5)
    {path, opts} = Keyword.pop(opts, :trace)
    if not is_integer(runs) or runs < 1, do: Options.refuse!(runs, :runs, "an integer from 1 up")
    check_path!(path)
    fun |> Jit.with_compiled(args, opts, &median(&1, &2, &3, runs)) |> save(path)
  end

  @spec of_block((-> result), keyword()) :: {result, Profile.t()} when result: term()
  def of_block(block, opts) do
    if not is_function(block, 0) do
      raise ArgumentError,
            "expected a function of no arguments, got: #{inspect(block)}. " <>
              "Rexla.profile/3 takes a function and its arguments"
    end

    path = Keyword.validate!(opts, [:trace])[:trace]
    check_path!(path)
    # A wrong path should not cost the result of a long block.
    if path, do: File.write!(path, "", [:append])
    {result, time, contents} = record(&Recording.while_open(&1, block))
    {result, contents |> Summary.profile(time) |> save(path)}
  end

  defp median(compiled, args, hooks, runs) do
    {executables, call} = timed(compiled, args, hooks)

    [_warm_up | calls] =
      for _ <- 0..runs do
        Enum.each(executables, &Client.synchronize(&1.client))
        call |> record() |> Tuple.delete_at(0)
      end

    {time, contents} = calls |> List.keysort(0) |> Enum.at(div(runs - 1, 2))
    Summary.profile(contents, time)
  end

  # The executables, and a call whose launches go to the recording that it is given.
  defp timed(%Compiled{executable: executable} = compiled, args, hooks) do
    twin = &%{compiled | executable: Recording.twin(&1, executable)}
    {[executable], &Compiled.run(twin.(&1), kept(args), hooks)}
  end

  defp timed(%Sharded{executables: executables} = sharded, args_list, hooks) do
    twin = &%{sharded | executables: for(it <- executables, do: Recording.twin(&1, it))}
    {executables, &Sharded.run(twin.(&1), Enum.map(args_list, fn args -> kept(args) end), hooks)}
  end

  defp kept(args), do: for(arg <- args, do: fn -> Compat.kept(arg.()) end)

  defp record(fun) do
    Recording.with_new(fn recording ->
      started = System.monotonic_time(:nanosecond)
      result = fun.(recording)
      gpus = for {_, %{client: %{platform: :cuda} = it}} <- Recording.programs(recording), do: it
      gpus |> Enum.uniq() |> Enum.each(&Client.synchronize/1)
      time = (System.monotonic_time(:nanosecond) - started) / 1000
      {result, time, Recording.read(recording)}
    end)
  end

  defp check_path!(path),
    do: if(not (is_nil(path) or is_binary(path)), do: Options.refuse!(path, :trace, "a path"))

  defp save(profile, path) do
    if path, do: File.write!(path, Profile.Trace.encode(profile))
    profile
  end
end
