defmodule Rexla.Doctor do
  @moduledoc """
  Examines this machine, and says what keeps Rexla from working on it and what to do about that.

  `mix rexla.doctor` prints the report in a project, and `table/1` shows it in IEx or Livebook.
  `report/1` gives it as data. [Troubleshooting](troubleshooting.md#causes) lists the causes.

  `full_report/1`, or `mix rexla.doctor --full`, also holds every kind of GPU kernel to the CPU.
  """

  alias Rexla.{Client, Config, DiskCache, Native}
  alias Rexla.Doctor.{Checks, Full, Problems, Redact, Table, Text}

  @typedoc """
  Plain data, which can be encoded as JSON. Later versions may add keys.

    * `:ok` - whether `:client` gave the right result in every check
    * `:client` - the client that was asked about, or else the default one
    * `:driver` - `nil` if none is installed
    * `:cards` - `:ptx_target` and `:ptx_version` are the highest that Rexla writes for the card
    * `:cache` - `nil` if the disk cache is off, or there is no card to use it
    * `:problems` - all that were found, whether or not they affect `:client`
    * `:environment` - the variables that change what Rexla or the driver does, if they are set
    * `:full` - what `full_report/1` adds, or `nil`
  """
  @type report :: %{
          ok: boolean(),
          client: atom(),
          version: String.t(),
          cpu: %{simd: String.t(), simd_levels: [String.t()]},
          driver: driver() | nil,
          cards: [card()],
          cache: cache() | nil,
          clients: [client()],
          problems: [problem()],
          environment: %{String.t() => String.t()},
          full: full() | nil
        }

  @typedoc "The outcome of the full check. A measurement that was not taken has the value `nil`."
  @type full :: %{
          quick: boolean(),
          seconds: float(),
          families: [family()],
          measurements: [%{name: String.t(), value: float() | nil, unit: String.t()}]
        }

  @typedoc """
  A family of kernels, with the number of cases that began and the entry points that they compiled to.

  It is `:absent` if the card lacks its instructions or `REXLA_CUDA_MATMUL` rules them out, and
  `:not_run` if the card was lost before.
  """
  @type family :: %{
          name: atom(),
          status: :passed | :failed | :absent | :not_run,
          cases: non_neg_integer(),
          kernels: [String.t()],
          failures: [String.t()]
        }

  @typedoc "NVIDIA's driver. What could not be found out is `nil`."
  @type driver :: %{
          library: String.t() | nil,
          release: String.t() | nil,
          kernel_module: String.t() | nil,
          cuda: String.t() | nil
        }

  @typedoc "A GPU. What could not be found out is `nil`."
  @type card :: %{
          id: non_neg_integer(),
          name: String.t() | nil,
          capability: String.t() | nil,
          total_bytes: non_neg_integer() | nil,
          free_bytes: non_neg_integer() | nil,
          ptx_target: String.t() | nil,
          ptx_version: String.t() | nil
        }

  @typedoc "The folder that keeps GPU code between runs of the VM."
  @type cache :: %{
          folder: String.t(),
          entries: non_neg_integer(),
          bytes: non_neg_integer(),
          max_bytes: pos_integer()
        }

  @typedoc "A client, and the names of the checks that it passed."
  @type client :: %{
          name: atom(),
          ok: boolean(),
          device: String.t() | nil,
          passed: [atom()],
          error: String.t() | nil
        }

  @typedoc "`:cause` is for programs to match on, and the rest is for people."
  @type problem :: %{
          cause: atom(),
          subject: String.t(),
          message: String.t(),
          detail: String.t(),
          remedy: String.t()
        }

  @variables ~w(CUDA_VISIBLE_DEVICES CUDA_DISABLE_PTX_JIT CUDA_DISABLE_JIT LD_LIBRARY_PATH
                NVIDIA_DRIVER_CAPABILITIES REXLA_CPU_LEVEL REXLA_CPU_THREADS REXLA_DISK_CACHE
                REXLA_DISK_CACHE_BYTES REXLA_CPU_INTERPRET REXLA_CUDA_GRAPHS REXLA_CUDA_TUNING
                REXLA_CUDA_EXACT_ALLOCATIONS REXLA_CUDA_MATMUL REXLA_DUMP REXLA_SIM_PROFILE)

  @doc """
  Returns the report. What is wrong with the machine or the configuration is in it.
  It raises only if Rexla's application does not start.

  It compiles and runs a few small kernels on each client, and so opens them all.

  ## Options

    * `:client` - the name of the client that must work. The default is `Rexla.Client.default_name/0`

  ## Examples

      iex> Rexla.Doctor.report(client: :host).ok
      true

  """
  @spec report(keyword()) :: report()
  def report(opts \\ []) do
    start!()
    {settings, cache_errors} = attempt(&DiskCache.settings!/0)
    facts = Native.ok!(Native.diagnose(settings))
    cards = Enum.with_index(facts.cards)
    found = Problems.of_machine(facts.problem, cards)

    {name, choice_errors} = attempt(fn -> chosen!(opts[:client]) end)
    checks = Checks.all()
    examined = for client <- names(name, cards), do: examine(client, checks)
    {clients, client_errors} = Enum.unzip(examined)
    errors = Enum.concat([cache_errors, choice_errors | client_errors])

    %{
      ok: Enum.any?(clients, &(&1.name == name and &1.ok)),
      client: name,
      version: to_string(Application.spec(:rexla, :vsn)),
      cpu: cpu(facts.simd_levels),
      driver: driver(facts),
      cards: for({card, id} <- cards, do: card(card, id, facts.cuda)),
      cache: cache(facts.cache, settings),
      clients: clients,
      problems:
        found ++ Problems.of_cache(facts.cache, settings) ++ Problems.of_errors(errors, found),
      environment: Map.take(System.get_env(), @variables),
      full: nil
    }
  end

  @doc """
  Returns the report, after also checking every family of GPU kernels and measuring the card.

  Each family runs on ragged shapes, once between guard bytes and again as a CUDA graph, and its
  results are compared with the CPU's. Then come copy bandwidth, products, attention and launch
  latency. It is meant to take about three minutes, and needs 600 MiB of the card's memory.

  `:ok` is `false` if a result differs, if a kernel had to fall back to a slower form, or if there
  is no usable card. A failure does not stop the other cases, unless it loses the card. CUDA is then
  lost to the whole VM, so do not run this in one that serves requests.

  The report holds no path, host name or user name, so it can be pasted into a bug report. In
  Livebook, pipe it into `table/1`. In a release:

      bin/my_app eval 'IO.puts(Rexla.Doctor.format(Rexla.Doctor.full_report()))'

  ## Options

    * `:client` - the client whose card is checked. The default is the default client if that is
      on a GPU, and else `:cuda`
    * `:only` - the names of the families to check, such as `[:sort, :gemm_mma]`. The default is all
    * `:quick` - if `true`, large cases are left out and the measurements are too small to mean anything
    * `:progress` - the IO device that is told of each step, or `false`. The default is `:stdio`
    * `:timeout` - the milliseconds of silence after which the card is taken to hang. The default is two minutes

  """
  @spec full_report(keyword()) :: report()
  def full_report(opts \\ []) do
    start!()
    defaults = [client: nil, only: nil, quick: false, progress: :stdio, timeout: 120_000]
    settings = opts |> Keyword.validate!(defaults) |> Map.new() |> Full.settings!()
    report = report(client: settings.client || gpu_client())

    {full, problems} =
      case attempt(fn -> report.client && Client.fetch!(report.client) end) do
        {%Client{platform: :cuda, device_id: card}, []} ->
          Full.run(card, settings, Redact.filter(report))

        {%Client{name: name}, []} ->
          {nil, [not_a_gpu(name)]}

        {nil, _already_in_the_report} ->
          {nil, []}
      end

    ok = report.ok and full != nil and problems == []
    Redact.report(%{report | ok: ok, full: full, problems: report.problems ++ problems})
  end

  @doc """
  Returns a report as text for people.
  """
  @spec format(report()) :: String.t()
  defdelegate format(report), to: Text

  @doc """
  Returns a report, by default a new one, in a form that IEx and Livebook show as a table.

  ## Examples

      iex> table = Rexla.Doctor.table(Rexla.Doctor.report(client: :host))
      iex> to_string(table) =~ "The client :host works."
      true

  """
  @spec table(report()) :: Table.t()
  def table(%{clients: _, problems: _} = report \\ report()), do: %Table{report: report}

  defp start! do
    with {:error, {app, reason}} <- Application.ensure_all_started(:rexla) do
      message = "#{inspect(app)} does not start: #{Application.format_error(reason)}"
      raise Rexla.Error, reason: :unavailable, message: message
    end
  end

  defp attempt(fun, subject \\ "configuration") do
    {fun.(), []}
  rescue
    error in [ArgumentError, Rexla.Error, Rexla.OutOfMemoryError] -> {nil, [{subject, error}]}
  end

  defp gpu_client do
    case attempt(fn -> Client.fetch!(Client.default_name()) end) do
      {%Client{platform: :cuda, name: name}, []} -> name
      _ -> :cuda
    end
  end

  defp not_a_gpu(name),
    do: Problems.problem(:not_a_gpu, "client #{inspect(name)}", "its platform is :host")

  defp chosen!(nil), do: Client.default_name()
  defp chosen!(name), do: Config.name!(name, :client)

  defp names(chosen, cards) do
    configured = Application.get_env(:rexla, :clients, [])
    configured = if Keyword.keyword?(configured), do: Keyword.keys(configured), else: []
    cuda = if cards == [], do: [], else: [:cuda]
    Enum.uniq(List.wrap(chosen) ++ [:host] ++ cuda ++ configured)
  end

  defp examine(name, checks) do
    subject = "client #{inspect(name)}"
    {client, errors} = attempt(fn -> Client.fetch!(name) end, subject)

    {passed, errors} = Enum.reduce(checks, {[], errors}, &check(&1, &2, client, subject))
    error = Enum.find_value(errors, fn {_, error} -> Problems.detail(error) end)
    device = client && client.description
    {%{name: name, ok: errors == [], device: device, passed: passed, error: error}, errors}
  end

  defp check(check, {passed, []}, client, subject) do
    case attempt(fn -> Checks.run(check, client) end, subject) do
      {:ok, []} -> {passed ++ [check.name], []}
      {{:wrong, detail}, []} -> {passed, [{subject, detail}]}
      {nil, errors} -> {passed, errors}
    end
  end

  defp check(_check, failed, _client, _subject), do: failed

  defp cpu(levels) do
    asked = System.get_env("REXLA_CPU_LEVEL")
    %{simd: if(asked in levels, do: asked, else: List.last(levels)), simd_levels: levels}
  end

  defp driver(%{problem: %{cause: "no_driver"}}), do: nil

  defp driver(facts) do
    module =
      case File.read("/sys/module/nvidia/version") do
        {:ok, text} -> String.trim(text)
        {:error, _} -> nil
      end

    cuda = version(facts.cuda)
    %{library: facts.library, release: facts.release, kernel_module: module, cuda: cuda}
  end

  defp card(card, id, cuda) do
    {ptx_version, target} = Checks.highest_ptx(card.capability, cuda)

    card
    |> Map.take([:name, :total_bytes, :free_bytes])
    |> Map.merge(%{id: id, capability: version(card.capability)})
    |> Map.merge(%{ptx_target: target, ptx_version: version(ptx_version)})
  end

  defp cache(nil, _settings), do: nil

  defp cache(usage, {folder, max_bytes}),
    do: %{folder: folder, entries: usage.entries, bytes: usage.bytes, max_bytes: max_bytes}

  defp version(nil), do: nil
  defp version({major, minor}), do: "#{major}.#{minor}"
end
