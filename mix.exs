defmodule Mix.Tasks.Compile.RexlaNif do
  @moduledoc false
  # Builds the NIF with cargo. It lives here because it must exist before `lib` is compiled.
  # The manifest holds a digest of the Rust sources, so a fresh build never starts cargo.

  use Mix.Task.Compiler

  @sources ["Cargo.{toml,lock}", "native/*/{Cargo.toml,build.rs}", "native/*/src/**"]
  @cargo ~w(build --release --package rexla-nif --message-format json-render-diagnostics)

  @impl true
  def run(args) do
    digest = digest()

    if "--force" not in args and File.exists?(library()) and
         File.read(manifest()) == {:ok, digest} do
      {:noop, []}
    else
      install(build())
      File.mkdir_p!(Path.dirname(manifest()))
      File.write!(manifest(), digest)
      {:ok, []}
    end
  end

  @impl true
  def manifests, do: [manifest()]

  @impl true
  def clean, do: Enum.each([library(), manifest()], &File.rm/1)

  defp library, do: Path.join(Mix.Project.app_path(), "priv/librexla_nif.so")
  defp manifest, do: Path.join(Mix.Project.manifest_path(), "compile.rexla_nif")

  defp digest do
    files = @sources |> Enum.flat_map(&Path.wildcard/1) |> Enum.filter(&File.regular?/1)
    contents = for file <- files, do: [file, File.read!(file)]
    Base.encode16(:erlang.md5([System.get_env("RUSTFLAGS", "") | contents]))
  end

  # Cargo says where it put the library, which honours CARGO_TARGET_DIR and its own configuration.
  defp build do
    cargo =
      System.find_executable("cargo") ||
        Mix.raise("""
        Rexla is built with Rust, but `cargo` is not on PATH.
        Install the current stable Rust (https://rustup.rs) and compile again.\
        """)

    with {messages, 0} <- System.cmd(cargo, @cargo),
         [_, path] <- Regex.run(~r/"([^"]*librexla_nif\.(?:so|dylib))"/, messages) do
      path
    else
      {_, status} -> Mix.raise("cargo could not build Rexla's NIF (exit status #{status})")
      nil -> Mix.raise("cargo built no shared library for Rexla's NIF")
    end
  end

  # A running VM has the old file mapped, so it is replaced by a rename and never written over.
  defp install(built) do
    temporary = "#{library()}.#{System.pid()}"
    File.mkdir_p!(Path.dirname(temporary))
    File.cp!(built, temporary)
    File.rename!(temporary, library())
  end
end

defmodule Rexla.MixProject do
  use Mix.Project

  def project do
    [
      app: :rexla,
      name: "Rexla",
      version: "0.1.0",
      elixir: "~> 1.18",
      description: "An Nx backend and defn compiler for CPUs and NVIDIA GPUs, written in Rust",
      compilers: [:rexla_nif | Mix.compilers()],
      elixirc_paths: elixirc_paths(Mix.env()),
      test_load_filters: [&load_test?/1],
      test_ignore_filters: [&(not load_test?(&1))],
      prune_code_paths: not offline?(),
      deps: deps(),
      docs: &docs/0,
      package: [
        licenses: ["Apache-2.0"],
        files: ~w(Cargo.toml Cargo.lock README.md docs lib mix.exs native)
      ]
    ]
  end

  def application do
    nx = if offline?() and nx?(), do: [:nx, :telemetry], else: []
    [mod: {Rexla.Application, []}, extra_applications: [:logger | nx]]
  end

  defp deps do
    if offline?() do
      []
    else
      [
        {:nx, "~> 0.12.0 or ~> 0.13.0"},
        {:telemetry, "~> 0.4.0 or ~> 1.0"},
        {:kino, "~> 0.14", optional: true},
        {:kino_vega_lite, "~> 0.1.13", only: [:dev, :test]},
        {:ex_doc, "~> 0.40", only: :dev, runtime: false},
        {:axon, "~> 0.8", only: [:dev, :test]},
        {:bumblebee, "~> 0.7", only: [:dev, :test]},
        {:scholar, "~> 0.4", only: [:dev, :test]}
      ]
    end
  end

  defp docs do
    pages = ~w(README.md notebooks/*.livemd docs/*.md CONTRIBUTING.md)

    [
      main: "readme",
      extras: Enum.flat_map(pages, &Path.wildcard/1),
      groups_for_extras: [
        Notebooks: ~r"^notebooks/",
        Internals: ~r"architecture|cpu|cuda|gpu-|routines|development|simulator|testing|CONTRIB",
        Guides: ~r"^docs/"
      ],
      groups_for_modules: [
        Core: [Rexla.Client, Rexla.Buffer, Rexla.Executable],
        Diagnostics: ~r"^Rexla\.(Doctor|Explanation|MemoryMap|Profile)"
      ]
    ]
  end

  defp elixirc_paths(env) do
    cond do
      not nx?() -> ["lib/core"]
      env == :test -> ["lib", "test/support"]
      true -> ["lib"]
    end
  end

  defp load_test?(path) do
    String.ends_with?(path, "_test.exs") and (nx?() or String.contains?(path, "test/core/"))
  end

  # Offline, the applications on the code path (ERL_LIBS) stand in for Hex's, and Nx may be absent.
  defp offline?, do: System.get_env("REXLA_OFFLINE") in ["1", "true"]
  defp nx?, do: not offline?() or is_list(:code.lib_dir(:nx))
end
