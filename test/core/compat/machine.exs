defmodule Rexla.Machine do
  @moduledoc false
  # Another VM on a simulated machine of the test's choosing. A driver starts once for each OS
  # process and a fault is for good, so such tests cannot run in the suite's own VM.

  alias Rexla.{Buffer, Executable, Native}

  # They choose their own profiles, so one of the suite's runs is enough.
  defmacro __using__(_) do
    skip =
      System.get_env("REXLA_SIM_PROFILE") != "h100" and "it runs under scripts/with-gpu h100"

    quote do
      use ExUnit.Case, async: true
      import Rexla.Machine

      @moduletag skip: unquote(skip)

      setup do
        folder = Path.join(System.tmp_dir!(), "rexla-#{System.pid()}-#{System.unique_integer()}")
        File.mkdir_p!(folder)
        on_exit(fn -> File.rm_rf!(folder) end)
        %{folder: folder}
      end
    end
  end

  # This VM's code, and schedulers that do not spin.
  defp flags do
    ~w(+S 2 +sbwt none +sbwtdcpu none +sbwtdio none -pa) ++
      Enum.map(Enum.filter(:code.get_path(), &File.dir?/1), &to_string/1)
  end

  @doc "Starts a VM that stops with the caller. `wrapper` is a command to run it under."
  def boot(folder, variables \\ [], wrapper \\ []) do
    # An earlier VM may still call its driver, and must not replace this one's counters.
    control = Path.join(folder, "control#{System.unique_integer()}")
    File.mkdir_p!(control)
    defaults = [REXLA_SIM_CONTROL: control, REXLA_SIM_DUMP: folder, REXLA_SIM_DEVICES: 1]
    [program | args] = wrapper ++ [System.find_executable("erl")]

    {:ok, machine, _} =
      :peer.start_link(%{
        connection: :standard_io,
        exec: {~c"#{System.find_executable(program)}", Enum.map(args, &to_charlist/1)},
        args: Enum.map(flags(), &to_charlist/1),
        env:
          for(
            {name, value} <- Keyword.merge(defaults, variables),
            do: {~c"#{name}", ~c"#{value}"}
          ),
        wait_boot: 120_000
      })

    {:ok, _} = :peer.call(machine, :application, :ensure_all_started, [:rexla], :infinity)

    {:module, _} =
      :peer.call(machine, :code, :load_binary, [__MODULE__, ~c"", bytecode()], :infinity)

    :ok = :peer.call(machine, Logger, :configure, [[level: :none]], :infinity)
    machine
  end

  @doc "Runs the block on the machine, with the caller's variables, and returns its value."
  defmacro on(machine, do: block) do
    code =
      quote do
        import ExUnit.Assertions
        import Rexla.Machine
        unquote(block)
      end

    quote do: evaluate(unquote(machine), unquote(Macro.escape(code)), binding())
  end

  def evaluate(machine, code, binding),
    do: machine |> :peer.call(Code, :eval_quoted, [code, binding], :infinity) |> elem(0)

  ## On the machine

  @doc "Changes the simulator's settings, from its next call on."
  def simulate(settings) do
    lines = for {name, value} <- settings, do: "REXLA_SIM_#{name}=#{value}\n"
    File.write!(control("new"), lines)
    File.rename!(control("new"), control("settings"))
  end

  def count(counter) do
    lines = "counters" |> control() |> File.read!() |> String.split("\n", trim: true)
    counts = Map.new(lines, &List.to_tuple(String.split(&1)))
    String.to_integer(Map.fetch!(counts, counter))
  end

  @doc "The text of each module that the driver has been given."
  def ptx do
    files = Path.wildcard(Path.join(System.fetch_env!("REXLA_SIM_DUMP"), "*/*.ptx"))
    Enum.map(files, &File.read!/1)
  end

  @doc "The warnings that the native code logs while `fun` runs."
  def warnings(fun) do
    Native.ok!(Native.log_to(self(), :warning))
    fun.()
    # Warnings arrive in order and late, so one more is caused to mark the end.
    add(0, cache: control("counters"))
    receive_warnings()
  end

  defp receive_warnings do
    receive do
      {:log, :warning, text} ->
        if text =~ "counters was not written", do: [], else: [text | receive_warnings()]
    end
  end

  @doc "Adds `number` to 1, 2 and 3, in a kernel that no other number has."
  def add(number, opts \\ []) do
    program = """
    graph main(%x: s32[3]) {
      %number = const value=#{number} : s32[]
      %y = add %x, %number
      return %y
    }
    """

    for <<y::32-little <- run(program, [<<1::32-little, 2::32-little, 3::32-little>>], opts)>>,
      do: y
  end

  def run(program, args, opts \\ []) do
    executable = Executable.compile(program, Keyword.put_new(opts, :client, :cuda))
    [result] = Executable.run(executable, args)
    Buffer.to_binary(result)
  end

  @doc "Asserts that each of the doctor's kernels is right on the GPU, in its first form."
  def assert_works do
    import ExUnit.Assertions
    assert warnings(fn -> assert %{ok: true} = Rexla.Doctor.report(client: :cuda) end) == []
  end

  defp control(name), do: Path.join(System.fetch_env!("REXLA_SIM_CONTROL"), name)

  @after_compile __MODULE__
  def __after_compile__(_env, bytecode), do: :persistent_term.put(__MODULE__, bytecode)
  defp bytecode, do: :persistent_term.get(__MODULE__)
end
