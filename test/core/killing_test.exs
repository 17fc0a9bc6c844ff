Code.require_file("support.exs", __DIR__)

defmodule Rexla.KillingTest do
  # These count the long runs and the memory of the whole VM. The kernels would take hours.
  use ExUnit.Case, async: false
  import Rexla.CoreSupport
  alias Rexla.{Buffer, Client, Executable, Native}

  @endless [
    {"a row sum",
     """
     %i = iota : f32[1000000,10000000]
     %e = tanh %i
     %y = sum %e axes=[1]
     """},
    {"one sum", "%i = iota : f64[#{2 ** 38}]\n%y = sum %i"},
    {"a GEMM", "%i = iota : f32[64,100000000000]\n%y = dot %i, %i left=[1] right=[1]"}
  ]

  defp compile(body),
    do: Executable.compile("graph main() {\n#{body}\nreturn %y\n}", client: :host)

  defp long_runs, do: Native.long_runs() |> Native.ok!() |> Tuple.sum()

  defp start(count, run) do
    pids = for _ <- 1..count, do: spawn(run)
    on_exit(fn -> Enum.each(pids, &Process.exit(&1, :kill)) end)
    assert eventually(fn -> long_runs() == count end)
    pids
  end

  defp kill(pids) do
    Enum.each(pids, &Process.exit(&1, :kill))
    assert eventually(fn -> long_runs() == 0 end)
  end

  for {name, body} <- @endless do
    test "killing the callers of #{name} ends its launches and frees their memory" do
      {executable, host} = {compile(unquote(body)), Client.fetch!(:host)}
      before = settled(host)
      pids = start(16, fn -> Executable.run(executable, []) end)
      assert eventually(fn -> allocated(host) > before end)
      kill(pids)
      assert eventually(fn -> allocated(host) <= before end)
    end
  end

  test "a short call ends beside more long ones than have threads, and those can be killed too" do
    {long, short} =
      {compile(elem(List.last(@endless), 1)), compile("%i = iota : f64[50000000]\n%y = sum %i")}

    pids = start(300, fn -> Executable.run(long, []) end)
    {running, _waiting} = Native.ok!(Native.long_runs())
    assert running <= :erlang.system_info(:logical_processors)
    [sum] = Executable.run(short, [])
    assert Buffer.to_binary(sum) == <<50_000_000 * 49_999_999 / 2::float-little>>
    kill(pids)
  end

  @tag :tmp_dir
  @tag skip: !System.find_executable("mkfifo")
  test "a killed caller's compilation goes on, and those that waited for it free their schedulers",
       %{tmp_dir: folder} do
    in_new_vm [{"REXLA_DUMP", folder}, {"ELIXIR_ERL_OPTIONS", "+SDio 2"}] do
      text = "graph main() {\n%y = iota : u8[3]\nreturn %y\n}"
      %{client: client} = Executable.compile(text, client: :host, cache: false)
      # The next compilation stands still until its dump is read.
      [pipe] = Path.wildcard(System.fetch_env!("REXLA_DUMP") <> "/*/program.graph")
      File.rm!(pipe)
      {_, 0} = System.cmd("mkfifo", [pipe])
      cached = fn -> Rexla.Native.ok!(Rexla.Native.client_cache_size(client.ref)) end
      :timer.apply_after(60_000, :erlang, :halt, [1, [flush: false]])
      assert cached.() == {0, 0}

      for _ <- 1..3 do
        pid = spawn(fn -> Executable.compile(text, client: :host) end)
        compiling = {:current_function, {:rexla_nif, :compile, 4}}
        assert eventually(fn -> Process.info(pid, :current_function) == compiling end)
        assert eventually(fn -> cached.() == {1, 0} end)
        Process.exit(pid, :kill)
      end

      # This takes a dirty I/O scheduler.
      assert File.read!(pipe) =~ "iota"
      assert eventually(fn -> match?({1, bytes} when bytes > 0, cached.()) end)
    end
  end

  test "a killed loop that updates its argument leaves it as it was, and others' results right" do
    text = """
    graph test(%x: u8[100000]) {
      %go = any %x
      return %go
    }
    graph body(%x: u8[100000]) {
      %at = const value=5 : s32[]
      %part = const value=9 : u8[1000]
      %y = update_slice %x, %part, %at
      return %y
    }
    graph main(%x: u8[100000]) {
      %loop = while %x test=@test body=@body
      %y = result %loop index=0
      return %y
    }
    """

    data = :binary.copy(<<1>>, 100_000)
    {loop, x} = {Executable.compile(text, client: :host), buffer(data, client: :host)}
    pids = start(4, fn -> Executable.run(loop, [x]) end)
    sum = compile("%i = iota : f64[100000000]\n%y = sum %i")
    survivor = Task.async(fn -> Executable.run(sum, []) end)
    kill(pids)
    assert Buffer.to_binary(x) == data
    [total] = Task.await(survivor, :infinity)
    assert Buffer.to_binary(total) == <<100_000_000 * 99_999_999 / 2::float-little>>
  end
end
