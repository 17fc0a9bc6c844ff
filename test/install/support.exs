defmodule Rexla.InstallSupport do
  @moduledoc false
  # New projects that depend on Rexla, outside the checkout, and commands that see nothing of it.

  import ExUnit.Assertions

  @checkout Path.expand("../..", __DIR__)
  @nx? Code.ensure_loaded?(Nx)

  # What Erlang's and Elixir's own scripts call.
  @tools ~w(sh env basename dirname readlink cat cut sed grep mkdir uname od awk date git)

  def checkout, do: @checkout

  @doc "A folder that lasts as long as the test, with a copy of the package and a bare `bin`."
  def folder do
    folder = Path.join(System.tmp_dir!(), "rexla install #{System.pid()} #{unique()}")
    ExUnit.Callbacks.on_exit(fn -> File.rm_rf!(folder) end)
    File.mkdir_p!(Path.join(folder, "bin"))
    Enum.each(@tools, &link(folder, &1))

    # Mix wants Hex for any dependency from Hex, even one that a path overrides. So these projects
    # are offline, and find the Nx of this VM, if any, through ERL_LIBS.
    File.mkdir!("#{folder}/libs")

    for app <- ~w(nx complex telemetry)a,
        @nx?,
        do: File.ln_s!(:code.lib_dir(app), "#{folder}/libs/#{app}")

    archive = System.fetch_env!("REXLA_PACKAGE") <> ".tar.gz"
    :ok = :erl_tar.extract(archive, [:compressed, cwd: folder])
    File.rename!(Path.join(folder, Path.basename(archive, ".tar.gz")), package(folder))
    folder
  end

  defp unique, do: System.unique_integer([:positive])

  def package(folder), do: Path.join(folder, "rexla")

  @doc "Puts a program of this machine on the folder's PATH."
  def link(folder, program) do
    if path = System.find_executable(program), do: File.ln_s!(path, "#{folder}/bin/#{program}")
  end

  def config do
    nx = [default_backend: Rexla.Backend, default_defn_options: [compiler: Rexla]]
    [rexla: [default_client: :host]] ++ if(@nx?, do: [nx: nx], else: [])
  end

  @doc "Code that prints `result/0`."
  if @nx? do
    def computation do
      """
      x = Nx.iota({2, 3}, type: :f32)
      %Rexla.Backend{} = x.data
      y = Nx.Defn.jit(&Nx.dot(&1, [1], &1, [1])).(x)
      %Rexla.Backend{} = y.data
      IO.inspect(Nx.to_flat_list(y), label: "result")
      """
    end
  else
    def computation do
      """
      graph = "graph main(%x: f32[2,3]) {\\n %y = dot %x, %x left=[1] right=[1]\\n return %y\\n}"
      x = for number <- 0..5, into: <<>>, do: <<number::float-32-little>>
      [y] = graph |> Rexla.Executable.compile() |> Rexla.Executable.run([x])
      IO.inspect(for(<<n::float-32-little <- Rexla.Buffer.to_binary(y)>>, do: n), label: "result")
      """
    end
  end

  def result, do: "result: [5.0, 14.0, 14.0, 50.0]"

  @doc "Writes a project whose application runs the computation as it starts."
  def project(folder, source) do
    write(folder, "app/mix.exs", """
    defmodule App.MixProject do
      use Mix.Project
      def project, do: [app: :app, version: "1.0.0", deps: [{:rexla, #{inspect(source)}}]]
      def application, do: [mod: {App, []}]
    end
    """)

    write(folder, "app/config/config.exs", """
    import Config
    for {app, settings} <- #{inspect(config())}, do: config(app, settings)
    """)

    write(folder, "app/lib/app.ex", """
    defmodule App do
      use Application

      def start(_type, _args) do
        #{computation()}
        if System.get_env("RELEASE_NAME"), do: System.stop()
        Supervisor.start_link([], strategy: :one_for_one)
      end
    end
    """)
  end

  def write(folder, file, text) do
    path = Path.join(folder, file)
    File.mkdir_p!(Path.dirname(path))
    File.write!(path, text)
  end

  @doc "Replaces text that must be in the file."
  def edit(path, pattern, replacement) do
    before = File.read!(path)
    assert before =~ pattern
    File.write!(path, String.replace(before, pattern, replacement))
  end

  @doc """
  Runs a command in `:cd` under the folder, asserts whether it `:fails`, and gives its output.
  Its environment holds only Elixir, the folder's `bin` and `libs`, and `:env`.
  """
  def run(folder, command, opts \\ []) do
    elixir = Path.expand("../../bin", :code.lib_dir(:elixir))
    path = ["#{folder}/bin" | Keyword.get(opts, :path, [elixir, "#{:code.root_dir()}/bin"])]

    env =
      [HOME: folder, LANG: "C.UTF-8", REXLA_OFFLINE: 1, ERL_LIBS: "#{folder}/libs"] ++
        [PATH: Enum.join(path, ":")] ++ Keyword.get(opts, :env, [])

    # With no input, a question fails the command and does not hang it.
    args = ["-c", ~S(exec env -i "$@" </dev/null), "sh"]
    args = args ++ for({name, value} <- env, do: "#{name}=#{value}") ++ command
    cd = Path.join(folder, Keyword.get(opts, :cd, "app"))
    {output, status} = System.cmd("sh", args, cd: cd, stderr_to_stdout: true)
    assert status != 0 == Keyword.get(opts, :fails, false), output
    output
  end

  @doc "Adds cargo and rustc, but no linker, and gives the environment that they need."
  def add_rust(folder) do
    Enum.each(~w(cargo rustc), &link(folder, &1))
    homes = [CARGO_HOME: ".cargo", RUSTUP_HOME: ".rustup"]

    for({name, default} <- homes, do: {name, System.get_env("#{name}", home(default))}) ++
      Enum.filter(System.get_env(), &(elem(&1, 0) in ~w(RUSTUP_TOOLCHAIN RUSTFLAGS)))
  end

  defp home(path), do: Path.join(System.user_home!(), path)

  @doc """
  Adds a whole toolchain, and lets cargo build `copy` in the checkout's target folder, which saves
  minutes. A source that equals the checkout's takes its time, so that cargo finds it fresh.
  """
  def add_warm_rust(folder, copy) do
    Enum.each(~w(cc as ld), &link(folder, &1))

    for path <- Path.wildcard("#{copy}/native/**"), File.regular?(path) do
      original = Path.join(@checkout, Path.relative_to(path, copy))
      assert File.read!(path) == File.read!(original)
      File.touch!(path, File.stat!(original, time: :posix).mtime)
    end

    target = Path.expand(System.get_env("CARGO_TARGET_DIR", "target"), @checkout)
    [{:CARGO_TARGET_DIR, target} | add_rust(folder)]
  end
end
