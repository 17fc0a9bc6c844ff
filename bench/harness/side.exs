defmodule Bench.Side do
  @moduledoc """
  One contestant, in an OS process of its own that runs a program of `workers/`.

  A request and its reply are a line of JSON each. A worker that fails or overruns is ended, since a
  fault on a GPU spoils its context, and the next request starts another. One that cannot start is
  not tried again.
  """

  use GenServer
  alias Bench.Options

  @runtimes [:onnxruntime, :openvino]
  @peers [:jax, :torch, :sklearn, :llama_cpp | @runtimes]
  @workers Path.expand("../workers", __DIR__)
  @patience 600_000

  @spec peers() :: [atom()]
  def peers, do: @peers

  @doc "The peers that run models exported to ONNX."
  @spec runtimes() :: [atom()]
  def runtimes, do: @runtimes

  @spec label(atom()) :: String.t()
  def label(:rexla), do: "Rexla"
  def label(:jax), do: "JAX"
  def label(:torch), do: "PyTorch"
  def label(:sklearn), do: "scikit-learn"
  def label(:onnxruntime), do: "ONNX Runtime"
  def label(:openvino), do: "OpenVINO"
  def label(:llama_cpp), do: "llama.cpp"
  def label(:one_thread), do: "Rexla on one thread"
  def label(:two_threads), do: "Rexla on two threads"

  @doc "The sides that `rows` need, by name."
  @spec start_all([Bench.Row.t()], Options.t()) :: %{atom() => pid()}
  def start_all(rows, options) do
    names = Enum.uniq([:rexla | Enum.flat_map(rows, & &1.sides)])
    names = if options.alone or options.against != nil, do: names -- @peers, else: names
    # ONNX Runtime has no setting that holds it to AVX2, and it shares its target with OpenVINO.
    # llama.cpp is built for one processor.
    names = if options.avx2, do: names -- [:llama_cpp | @runtimes], else: names

    Map.new(names, fn name ->
      {:ok, side} = GenServer.start_link(__MODULE__, {name, options})
      {name, side}
    end)
  end

  @spec ask(pid(), atom(), map()) :: {:ok, term()} | {:error | :missing, String.t()}
  def ask(side, verb, arguments \\ %{}),
    do: GenServer.call(side, {:ask, verb, arguments}, :infinity)

  @doc "Ends the worker, if one is running."
  @spec stop(pid()) :: :ok
  def stop(side), do: GenServer.call(side, :stop, :infinity)

  @impl true
  def init({name, options}) do
    # Writing to a worker that has just died ends its port with a signal.
    Process.flag(:trap_exit, true)
    {:ok, %{name: name, options: options, port: nil, missing: nil}}
  end

  @impl true
  def handle_call(:stop, _from, state), do: {:reply, :ok, close(state)}

  def handle_call(_ask, _from, %{missing: why} = state) when why != nil,
    do: {:reply, {:missing, why}, state}

  def handle_call(ask, from, %{port: nil} = state), do: handle_call(ask, from, open(state))

  def handle_call({:ask, verb, arguments}, _from, state) do
    send(state.port, {self(), {:command, [JSON.encode!([verb, arguments]), ?\n]}})

    case reply(state, []) do
      {:ok, _} = reply -> {:reply, reply, state}
      error -> {:reply, error, close(state)}
    end
  end

  @impl true
  def handle_info(_from_an_ended_worker, state), do: {:noreply, state}

  defp open(%{name: name, options: options} = state) do
    [program | args] = command(name)
    device = if options.suite == :gpu, do: "cuda", else: "host"
    # Only agreement is checked on tiny sizes, and a peer on the CPU will do for that.
    device = if device == "cuda" and options.tiny and name in @peers, do: "any", else: device
    env = for {key, value} <- environment(name, options), do: {~c"#{key}", ~c"#{value}"}

    if path = System.find_executable(program) do
      settings = [:binary, :exit_status, line: 65_536, env: env, args: args ++ [device]]
      state = %{state | port: Port.open({:spawn_executable, path}, settings)}

      case reply(state, []) do
        {:ok, _} -> state
        {:error, why} -> %{close(state) | missing: why}
      end
    else
      %{state | missing: "there is no program #{program}"}
    end
  end

  defp command(name) when name in @peers,
    do: [System.get_env("REXLA_PYTHON", "python3"), "-B", "#{@workers}/peer.py", "#{name}"]

  defp command(_rexla) do
    # Consolidated protocols must come before Elixir's own, as they do in any Mix project.
    flag = &if(Path.basename(&1) == "consolidated", do: "-pa", else: "-pz")
    paths = Enum.flat_map(:code.get_path(), &[flag.(&1), List.to_string(&1)])
    ["elixir" | paths] ++ ["#{@workers}/rexla.exs"]
  end

  defp environment(:one_thread, options), do: environment(:rexla, %{options | threads: 1})
  defp environment(:two_threads, options), do: environment(:rexla, %{options | threads: 2})

  # Rexla and JAX are compared on first calls, so neither they nor the driver may keep compiled code.
  defp environment(:rexla, options) do
    [REXLA_CPU_THREADS: options.threads, REXLA_DISK_CACHE: "off", CUDA_CACHE_DISABLE: 1] ++
      if(options.avx2, do: [REXLA_CPU_LEVEL: "avx2"], else: [])
  end

  defp environment(:jax, options) do
    [PJRT_NPROC: options.threads, OPENBLAS_NUM_THREADS: options.threads] ++
      [JAX_ENABLE_COMPILATION_CACHE: false, CUDA_CACHE_DISABLE: 1] ++
      [XLA_PYTHON_CLIENT_PREALLOCATE: false] ++
      if(options.avx2, do: [XLA_FLAGS: "--xla_cpu_max_isa=AVX2"], else: [])
  end

  defp environment(:sklearn, options),
    do: [OMP_NUM_THREADS: options.threads, OPENBLAS_NUM_THREADS: options.threads]

  # None of these goes by OMP_NUM_THREADS, so their workers pass it on.
  defp environment(name, options) when name in [:llama_cpp | @runtimes],
    do: [OMP_NUM_THREADS: options.threads, OPENBLAS_NUM_THREADS: 1, ORT_DISABLE_TELEMETRY: 1]

  # OpenMP's threads spin for 20 ms, which outlasts any gap within a turn, in place of 200. The
  # profiler would log each start and stop.
  defp environment(:torch, options) do
    avx2 = [
      ATEN_CPU_CAPABILITY: "avx2",
      ONEDNN_MAX_CPU_ISA: "AVX2",
      MKL_ENABLE_INSTRUCTIONS: "AVX2"
    ]

    [OMP_NUM_THREADS: options.threads, MKL_NUM_THREADS: options.threads, KMP_BLOCKTIME: 20] ++
      [KINETO_LOG_LEVEL: 6] ++
      if(options.avx2, do: avx2, else: [])
  end

  defp reply(%{port: port} = state, start) do
    receive do
      {^port, {:data, {:noeol, part}}} -> reply(state, [start, part])
      {^port, {:data, {:eol, part}}} -> line(IO.iodata_to_binary([start, part]), state)
      {^port, {:exit_status, status}} -> {:error, "its process ended with status #{status}"}
      {:EXIT, ^port, reason} -> {:error, "its process ended: #{inspect(reason)}"}
    after
      patience(state.options) -> {:error, "it did not answer in time"}
    end
  end

  # Under a deadline, one row that hangs must leave time for the others.
  defp patience(%{deadline: nil}), do: @patience
  defp patience(options), do: min(Options.time_left(options), 120_000)

  defp line("@ok " <> json, _state), do: {:ok, JSON.decode!(json)}
  defp line("@error " <> json, _state), do: {:error, JSON.decode!(json)}

  defp line(log, state) do
    if log != "", do: IO.puts(:stderr, "#{label(state.name)}: #{log}")
    reply(state, [])
  end

  defp close(%{port: nil} = state), do: state

  defp close(%{port: port} = state) do
    with {:os_pid, pid} <- Port.info(port, :os_pid) do
      System.cmd("sh", ["-c", "kill -KILL #{pid}"], stderr_to_stdout: true)

      receive do
        {^port, {:exit_status, _}} -> :ok
      after
        5_000 -> :ok
      end
    end

    %{state | port: nil}
  end
end
