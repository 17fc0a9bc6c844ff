defmodule Rexla.PackageTest do
  # What Hex and a user's Mix make of the package, checked without Hex.
  use ExUnit.Case, async: true

  @moduletag :mix

  @reports [Rexla.Doctor.Table, Rexla.Explanation, Rexla.MemoryMap, Rexla.Profile]

  test "a user's project gets Nx and Telemetry through Rexla, and the others only if it asks" do
    {deps, []} = Code.eval_string(in_project(nil, "IO.inspect(config[:deps], limit: :infinity)"))

    # Hex records a dependency unless its `:only` leaves out `:prod`.
    required =
      for dep <- deps,
          [name, _version | options] = Tuple.to_list(dep),
          options = List.flatten(options),
          :prod in List.wrap(options[:only] || :prod),
          do: {name, options}

    optional = for name <- [:kino, :axon, :safetensors], do: {name, [optional: true]}
    assert required == [nx: [], telemetry: []] ++ optional
  end

  test "an offline build, which lists no dependencies, cannot become the Hex package" do
    code = """
    for {task, run} <- config[:aliases] do
      try do run.([]) rescue error -> IO.puts([to_string(task), ": ", error.message]) end
    end
    """

    assert in_project("1", code) =~ ~r/^hex.build: Unset REXLA_OFFLINE.*\nhex.publish: Unset /
    assert in_project(nil, code) == ""
  end

  @tag :tmp_dir
  test "the Kino views are found when Rexla was compiled before Kino", %{tmp_dir: folder} do
    # Only Rexla is on this compiler's path.
    sources = ["lib/rexla/kino.ex" | Path.wildcard("lib/rexla/kino/*.ex")]
    args = ~w(--warnings-as-errors --ignore-module-conflict -o) ++ [folder | sources]
    args = ["-pa", Mix.Project.compile_path() | args]

    assert System.cmd("elixirc", args, env: [{"ERL_LIBS", nil}], stderr_to_stdout: true) ==
             {"", 0}

    assert Enum.sort(Protocol.extract_impls(Kino.Render, [folder])) == @reports
  end

  # Runs code in a new VM, with the project's `config` for this value of REXLA_OFFLINE.
  defp in_project(offline, code) do
    script = ~s[Mix.start(); Code.require_file("mix.exs"); config = Mix.Project.config(); #{code}]
    {output, 0} = System.cmd("elixir", ["-e", script], env: [{"REXLA_OFFLINE", offline}])
    output
  end
end
