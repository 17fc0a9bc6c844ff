Code.require_file("../core/support.exs", __DIR__)

defmodule Rexla.TelemetryTest do
  # Handlers see the events of the whole VM.
  use ExUnit.Case, async: false
  import Rexla.CoreSupport
  alias Rexla.{Client, Executable, Hooks}

  @spans for ending <- [:start, :stop, :exception], do: [:rexla, :run, ending]

  defp attach(events) do
    ref = :telemetry_test.attach_event_handlers(self(), events)
    on_exit(fn -> :telemetry.detach(ref) end)
    ref
  end

  defp quiet?, do: eventually(fn -> not Hooks.any?() end)

  test "the first run after a handler is attached is a span, eager or compiled" do
    x = Nx.iota({3}, type: :f32)
    name = Client.default_name()

    for run <- [&Nx.exp/1, Rexla.jit(&Nx.exp/1)] do
      run.(x)
      assert quiet?()
      ref = attach(@spans)
      run.(x)
      assert_received {[:rexla, :run, :start], ^ref, %{system_time: _}, %{client: ^name}}
      assert_received {[:rexla, :run, :stop], ^ref, %{duration: duration}, metadata}
      assert duration > 0
      assert %{inputs: [{{:f, 32}, {3}}], outputs: [{{:f, 32}, {3}}], device_id: 0} = metadata
      refute_received {_, ^ref, _, _}
      :telemetry.detach(ref)
    end
  end

  test "a run that raises ends its span with the exception" do
    executable =
      Executable.compile("graph main(%x: u8[1]) {\n%c = host_call %x id=0\nreturn %x\n}")

    ref = attach([[:rexla, :run, :exception]])
    opts = [callbacks: %{0 => fn _ -> raise "refused" end}]
    assert_raise RuntimeError, fn -> Executable.run(executable, [<<1>>], opts) end
    assert_received {_, ^ref, %{duration: _}, %{kind: :error, reason: %{message: "refused"}}}
  end

  test "the poller's function reports memory, caches and long runs" do
    ref = attach([[:rexla, :memory], [:rexla, :cache], [:rexla, :long_runs]])
    %{platform: platform} = Client.fetch!()
    x = Rexla.jit(&Nx.cos/1).(Nx.iota({1001}, type: :f32))
    assert Rexla.Telemetry.measure() == :ok
    assert_received {[:rexla, :memory], ^ref, memory, %{platform: ^platform, device_id: 0}}
    assert memory.allocated >= Nx.byte_size(x) and memory.peak >= memory.allocated
    assert_received {[:rexla, :long_runs], ^ref, %{running: _, waiting: _}, _}

    for cache <- [:eager, :functions] do
      assert_received {[:rexla, :cache], ^ref, size, %{cache: ^cache}}
      assert size.entries > 0 and size.bytes > 0
    end

    assert_received {_, ^ref, size, %{cache: :executables, platform: ^platform, device_id: 0}}
    assert size.entries > 1 and size.bytes > 0
    assert Nx.to_number(x[0]) == 1
  end

  test "runs leave their fast path only while something needs them to" do
    attach([[:another, :library]])
    assert quiet?()
    ticks = fn -> for _ <- 1..3, do: Hooks |> tap(&send(&1, :tick)) |> :sys.get_state() end

    Hooks.during(:a_test, fn ->
      ticks.()
      assert Hooks.any?()
    end)

    assert quiet?()
    attach(@spans)
    ticks.()
    assert Hooks.any?()
  end
end
