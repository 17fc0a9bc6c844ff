defmodule Rexla.LogTest do
  use ExUnit.Case, async: false

  @doc false
  def log(%{level: level, msg: {:string, text}}, %{config: test}), do: send(test, {level, text})

  defp restart_at(level) do
    Application.put_env(:rexla, :log_level, level)
    :ok = Supervisor.terminate_child(Rexla.Supervisor, Rexla.Log)
    {:ok, _} = Supervisor.restart_child(Rexla.Supervisor, Rexla.Log)
  end

  defp compile_something_new do
    value = System.unique_integer([:positive])
    Rexla.Executable.compile([{[{:const, [], [value: value], {{:s, 64}, {}}}], [0]}])
  end

  setup do
    :ok = :logger.add_handler(:rexla_test, __MODULE__, %{config: self()})

    on_exit(fn ->
      :logger.remove_handler(:rexla_test)
      restart_at(:info)
    end)
  end

  @tag :capture_log
  test "a compilation logs its progress only once it has outlasted the caller's patience" do
    compile = fn patience ->
      program = [{[{:iota, [], [], {{:s, 32}, {5}}}], [0]}]
      {:ok, _} = Rexla.Native.compile(Rexla.Client.fetch!().ref, program, false, {patience, nil})
    end

    compile.(3_600_000)
    refute_receive {:info, _}, 100
    compile.(0)
    assert last_report() =~ ~r/^Rexla: [\d.]+ s into compiling 1 ops for \w+: done, in 1 kernels$/
  end

  defp last_report do
    assert_receive {:info, text}, 30_000
    if text =~ ": done", do: text, else: last_report()
  end

  @tag :capture_log
  test "native events reach Logger, and debug ones only when asked for" do
    compile_something_new()
    refute_receive {:debug, _}, 100
    restart_at(:debug)
    compile_something_new()
    assert_receive {:debug, "Rexla: compiled 1 nodes" <> _}
  end
end
