defmodule Rexla.Build.Cargo do
  @moduledoc false
  # Builds the native library from source.
  #
  # Cargo's output goes through Mix's shell, as a notebook shows nothing of the VM's own stderr.

  @build ~w(build --release --package rexla-nif --message-format json-render-diagnostics)
  @tree ~w(tree --package rexla-nif --edges normal,build --prefix none --format={p})

  @doc "Gives the path of the library, or what stands in the way and how to mend it."
  @spec build() :: {:ok, Path.t()} | {:error, String.t()}
  def build do
    with {:ok, cargo} <- find(),
         {:ok, crates} <- run(cargo, @tree, MapSet.new(), &count/2),
         start = %{total: MapSet.size(crates), done: MapSet.new(), library: nil},
         {:ok, %{library: library}} <- run(cargo, @build, start, &follow/2) do
      if library, do: {:ok, library}, else: {:error, "Cargo built no shared library."}
    end
  end

  defp find do
    [_, wanted] = Regex.run(~r/^rust-version = "(.*)"/m, File.read!("Cargo.toml"))

    case System.find_executable("cargo") do
      nil ->
        {:error, "`cargo` is not on PATH. Install Rust #{wanted} or later (https://rustup.rs)."}

      cargo ->
        check_version(cargo, wanted)
    end
  end

  # An old cargo would only fail to parse the manifest.
  defp check_version(cargo, wanted) do
    {output, _status} = System.cmd(cargo, ["--version"], stderr_to_stdout: true)
    found = with [_, version] <- Regex.run(~r/^cargo (\d+(?:\.\d+)+)/m, output), do: version

    cond do
      found == nil ->
        {:error, "`#{cargo} --version` fails:\n\n#{String.trim(output)}"}

      numbers(found) < numbers(wanted) ->
        {:error,
         "It needs Rust #{wanted} or later, and #{cargo} is #{found}. " <>
           "Run `rustup update stable`, or install Rust from https://rustup.rs."}

      true ->
        {:ok, cargo}
    end
  end

  defp numbers(version), do: version |> String.split(".") |> Enum.map(&String.to_integer/1)

  defp count(line, crates) do
    case Regex.run(~r/^[\w-]+ v\S+/, line) do
      [crate] -> MapSet.put(crates, crate)
      nil -> show(line, crates)
    end
  end

  defp follow("{" <> _ = line, state) do
    case JSON.decode(line) do
      {:ok, %{"reason" => "compiler-artifact"} = artifact} -> finish(artifact, state)
      _ -> state
    end
  end

  defp follow("   Compiling " <> crate, state) do
    [name | _] = String.split(crate)
    show("  [#{MapSet.size(state.done)}/#{state.total}] compiling #{name}", state)
  end

  defp follow(line, state), do: show(line, state)

  defp finish(%{"target" => %{"kind" => ["custom-build"]}}, state), do: state

  # Cargo says where it put the library, which honours CARGO_TARGET_DIR and its own configuration.
  defp finish(%{"target" => %{"name" => "rexla_nif"}, "filenames" => files}, state),
    do: %{state | library: Enum.find(files, &(Path.extname(&1) in ~w(.so .dylib .dll)))}

  defp finish(%{"package_id" => crate}, state), do: %{state | done: MapSet.put(state.done, crate)}

  defp show(line, state) do
    Mix.shell().info(line)
    state
  end

  # Folds over the lines of cargo's output as they come.
  defp run(cargo, args, state, fun) do
    options = [:binary, :exit_status, :stderr_to_stdout, :hide, line: 65_536]
    env = [{~c"CARGO_TERM_COLOR", ~c"never"}, {~c"CARGO_TERM_PROGRESS_WHEN", ~c"never"}]
    port = Port.open({:spawn_executable, cargo}, [args: args, env: env] ++ options)
    read(port, [], state, fun)
  end

  defp read(port, output, state, fun) do
    receive do
      {^port, {:data, {_, line}}} ->
        read(port, [output, line, ?\n], fun.(String.replace_invalid(line), state), fun)

      {^port, {:exit_status, 0}} ->
        {:ok, state}

      {^port, {:exit_status, status}} ->
        {:error, explain(IO.iodata_to_binary(output), status)}
    end
  end

  defp explain(output, status) do
    cond do
      linker = Regex.run(~r/linker `(.*)` not found/, output, capture: :all_but_first) ->
        "Rust needs a linker, and `#{linker}` is not on PATH. Install #{linker_package()}."

      output =~ ~r/failed to (download|get|fetch)|no matching package/ ->
        "Cargo cannot download the crates that it needs. See to the network, or to cargo's proxy."

      output =~ "SIGKILL" ->
        "The Rust compiler was killed, most likely for lack of memory. Set CARGO_BUILD_JOBS=1."

      true ->
        "Cargo failed with exit status #{status}. Its errors are above."
    end
  end

  defp linker_package do
    case :os.type() do
      {:win32, _} -> "Visual Studio's C++ build tools"
      {:unix, :darwin} -> "Apple's command line tools, with `xcode-select --install`"
      {:unix, _} -> "a C compiler, such as the package build-essential or gcc"
    end
  end
end
