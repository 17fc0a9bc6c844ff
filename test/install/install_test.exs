Code.require_file("support.exs", __DIR__)
Code.require_file("../livebook/pages.exs", __DIR__)

defmodule Rexla.InstallTest do
  use ExUnit.Case, async: true

  import Rexla.InstallSupport

  @moduletag :mix
  @moduletag timeout: :timer.minutes(30)

  setup do: [folder: folder()]

  @tag :first_install
  test "from the package, with no Rust and no C compiler", %{folder: folder} do
    run(folder, ["sh", "-c", "command -v cargo || command -v cc"], cd: ".", fails: true)
    project(folder, path: package(folder))

    {time, output} = :timer.tc(fn -> run(folder, ~w(mix do deps.get + run)) end, :millisecond)
    IO.puts("\nFrom deps to a result in #{Float.round(time / 1000, 1)} s")

    assert output =~ "Using Rexla's prebuilt/x86_64-linux-gnu/"
    assert output =~ result()
    refute output =~ "warning"
    assert run(folder, ~w(mix run)) == result() <> "\n"
  end

  test "from a git URL, which builds from source", %{folder: folder} do
    # The working tree is what is under test, whether or not it is committed.
    {files, 0} = System.cmd("git", ~w(ls-files -zco --exclude-standard), cd: checkout())

    for file <- String.split(files, <<0>>, trim: true),
        {:ok, text} <- [File.read(Path.join(checkout(), file))],
        do: write(folder, "origin/#{file}", text)

    commit = "git -c user.name=Test -c user.email=test@example.com commit -qm Test"
    run(folder, ["sh", "-c", "git init -q && git add . && #{commit}"], cd: "origin")

    project(folder, git: "file://#{folder}/origin")
    run(folder, ~w(mix deps.get))
    output = run(folder, ~w(mix run), env: add_warm_rust(folder, "#{folder}/app/deps/rexla"))

    assert output =~ "as this copy has no prebuilt libraries"
    assert output =~ result()
  end

  test "through Mix.install", %{folder: folder} do
    write(folder, "script.exs", """
    Mix.install([{:rexla, path: #{inspect(package(folder))}}], config: #{inspect(config())})
    Code.eval_string(#{inspect(computation())})
    """)

    assert run(folder, ~w(elixir script.exs), cd: ".") =~ result()
  end

  test "as a release that is moved, and that says so if it loses its library", %{folder: folder} do
    project(folder, path: package(folder))
    run(folder, ~w(mix release), env: [MIX_ENV: "prod"])
    File.rename!("#{folder}/app/_build/prod/rel/app", "#{folder}/moved")
    Enum.each(~w(app rexla libs), &File.rm_rf!("#{folder}/#{&1}"))

    opts = [cd: "moved", path: [], env: [RELEASE_DISTRIBUTION: "none"]]
    assert run(folder, ~w(bin/app start), opts) =~ result()

    assert [library] = Path.wildcard("#{folder}/moved/lib/rexla-*/**/*.so")
    File.rm!(library)
    output = run(folder, ~w(bin/app start), [fails: true] ++ opts)
    assert output =~ ~r/native library, .*moved.*, cannot be loaded on this system/
  end

  @tag skip: not Code.ensure_loaded?(Nx) and "Nx is absent"
  test "as a release with the guide's serving", %{folder: folder} do
    project(folder, path: package(folder))
    scorer = Rexla.Pages.example("docs/deployment.md", "A serving in a release")
    write(folder, "app/lib/scorer.ex", scorer)

    write(folder, "app/lib/app.ex", """
    defmodule App do
      use Application

      def start(_type, _args) do
        started = Supervisor.start_link([MyApp.Scorer], strategy: :one_for_one)
        IO.inspect(MyApp.Scorer.score([2, 1, 0]), label: "score")
        System.stop()
        started
      end
    end
    """)

    run(folder, ~w(mix release), env: [MIX_ENV: "prod"])
    opts = [cd: "app/_build/prod/rel/app", path: [], env: [RELEASE_DISTRIBUTION: "none"]]
    assert run(folder, ~w(bin/app start), opts) =~ "score: 0.5"
  end

  test "REXLA_BUILD=1 builds the package's sources, and shows progress", %{folder: folder} do
    project(folder, path: package(folder))
    env = [REXLA_BUILD: 1] ++ add_warm_rust(folder, package(folder))
    File.touch!("#{package(folder)}/native/nif/src/lib.rs")
    lock = File.read!("#{package(folder)}/Cargo.lock")

    output = run(folder, ~w(mix run), env: env)
    assert output =~ "as REXLA_BUILD is set"
    assert [_, done, total] = Regex.run(~r"\[(\d+)/(\d+)\] compiling rexla-nif", output)
    assert String.to_integer(done) < String.to_integer(total)
    assert output =~ result()
    assert File.read!("#{package(folder)}/Cargo.lock") == lock
  end

  test "the package holds no simulator", %{folder: folder} do
    files = Enum.filter(Path.wildcard("#{package(folder)}/**"), &File.regular?/1)
    assert "#{package(folder)}/LICENSE" in files
    refute File.exists?("#{package(folder)}/native/sim")

    for file <- files, Path.extname(file) == ".so" do
      assert Path.basename(file) == "librexla_nif.so"
      refute File.read!(file) =~ "REXLA_SIM"
    end
  end
end
