for file <- ~w(sources prebuilt cargo compiler), do: Code.require_file("mix/#{file}.exs", __DIR__)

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
      aliases: aliases(),
      docs: &docs/0,
      package: package()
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
        {:telemetry, "~> 0.4.2 or ~> 1.0"},
        {:kino, "~> 0.14", optional: true},
        {:kino_vega_lite, "~> 0.1.13", only: [:dev, :test]},
        {:ex_doc, "~> 0.40", only: :dev, runtime: false},
        {:axon, "~> 0.8", optional: true},
        {:safetensors, "~> 0.1.3", optional: true},
        {:bumblebee, "~> 0.7", only: [:dev, :test]},
        {:scholar, "~> 0.4", only: [:dev, :test]}
      ]
    end
  end

  # Offline there are no dependencies, so Hex would make a package that does not require Nx.
  defp aliases do
    refuse = fn _args -> Mix.raise("Unset REXLA_OFFLINE to build or publish the Hex package") end
    for task <- [:"hex.build", :"hex.publish"], offline?(), do: {task, refuse}
  end

  # Only the folder that scripts/package lays out has `prebuilt`, so Hex publishes from no other.
  defp package do
    texts = ~w(README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs notebooks)

    [
      licenses: ["Apache-2.0"],
      links: %{},
      build_tools: ["mix"],
      files: ~w(mix.exs mix lib prebuilt) ++ texts ++ Rexla.Build.Sources.paths()
    ]
  end

  defp docs do
    guide =
      ~w(installation usage quantization sharding custom-kernels migrating-from-exla deployment tuning troubleshooting numerics upstream options)

    pages =
      ["README.md" | Enum.map(guide, &"docs/#{&1}.md")] ++
        ~w(CHANGELOG.md notebooks/*.livemd docs/internals/overview.md docs/internals/*.md CONTRIBUTING.md LICENSE)

    [
      main: "readme",
      skip_code_autolink_to: ["Nx.donatable/1"],
      extras: pages |> Enum.flat_map(&Path.wildcard/1) |> Enum.uniq(),
      groups_for_extras: [
        Guide: ~r"^docs/[^/]*$",
        Notebooks: ~r"^notebooks/",
        Internals: ~r"^docs/internals/|CONTRIBUTING"
      ],
      groups_for_modules: [
        Core: [Rexla.Client, Rexla.Buffer, Rexla.Executable],
        "Custom kernels": ~r"^Rexla\.CustomCall",
        Diagnostics: ~r"^Rexla\.(Doctor|Explanation|MemoryMap|Profile)"
      ]
    ]
  end

  # The modules that build without Nx, each with the modules under it.
  @core ~w(application buffer cache client code_version collector config control_word device
           disk_cache doctor error executable format freed hooks lock log memory_map native
           options out_of_memory_error packing recent recording run sweeper telemetry trimmer)

  defp elixirc_paths(env) do
    cond do
      not nx?() -> ["lib/mix" | Enum.flat_map(@core, &["lib/rexla/#{&1}.ex", "lib/rexla/#{&1}"])]
      env == :test -> ["lib", "test/support"]
      true -> ["lib"]
    end
  end

  defp load_test?(path) do
    cond do
      not String.ends_with?(path, "_test.exs") -> false
      path =~ "test/install/" -> System.get_env("REXLA_PACKAGE") != nil
      true -> nx?() or path =~ "test/core/"
    end
  end

  # Offline, the applications on the code path (ERL_LIBS) stand in for Hex's, and Nx may be absent.
  defp offline?, do: System.get_env("REXLA_OFFLINE") in ["1", "true"]
  defp nx?, do: not offline?() or is_list(:code.lib_dir(:nx))
end
