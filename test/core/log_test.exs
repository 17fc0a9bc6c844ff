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

  @tag :capture_log
  test "native events reach Logger, and debug ones only when asked for" do
    :ok = :logger.add_handler(:rexla_test, __MODULE__, %{config: self()})

    on_exit(fn ->
      :logger.remove_handler(:rexla_test)
      restart_at(:warning)
    end)

    compile_something_new()
    refute_receive {:debug, _}, 100
    restart_at(:debug)
    compile_something_new()
    assert_receive {:debug, "Rexla: compiled 1 nodes" <> _}
  end
end
