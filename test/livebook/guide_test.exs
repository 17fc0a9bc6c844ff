Code.require_file("pages.exs", __DIR__)

defmodule Rexla.GuideTest do
  # Follows the documentation's links, and runs the guide's examples as they are printed.
  use ExUnit.Case, async: false

  alias Rexla.Pages

  @moduletag :mix
  @compile {:no_warn_undefined, MyApp.Scorer}

  describe "links" do
    test "in the pages lead to a file and a heading that exist" do
      links =
        for page <- Pages.all(), link <- Pages.links(File.read!(page)), do: {page, link}

      assert {"README.md", {"docs/installation.md", "tested-systems"}} in links

      assert Enum.reject(links, fn {page, {path, anchor}} ->
               target = if path == "", do: page, else: Path.expand(path, Path.dirname(page))
               Pages.has?(target, anchor)
             end) == []
    end

    # ExDoc puts every page in one folder, so it finds a page by its file name alone.
    test "in the reference lead to a page of ExDoc's, which has them all under distinct names" do
      extras = Mix.Project.config()[:docs].()[:extras]
      assert Enum.sort(extras -- ["LICENSE"]) == Pages.all()
      by_name = Map.new(extras, &{Path.basename(&1), &1})
      assert map_size(by_name) == length(extras)

      links =
        for file <- Path.wildcard("lib/**/*.ex"),
            {path, _} = link <- Pages.links(File.read!(file)),
            Path.extname(path) == ".md",
            do: link

      assert {"options.md", "clients"} in links
      assert Enum.reject(links, &Pages.has?(by_name[elem(&1, 0)] || "", elem(&1, 1))) == []
    end

    test "in comments and messages name a page that exists" do
      named =
        for file <- Path.wildcard("{bench,examples,lib,mix,scripts,test}/**"),
            File.regular?(file),
            [page] <- Regex.scan(~r"docs/[\w/-]+\.md", File.read!(file)),
            do: {file, page}

      assert named != []
      assert Enum.reject(named, &File.exists?(elem(&1, 1))) == []
    end
  end

  describe "the examples" do
    for {page, heading} <- [
          {"docs/usage.md", "Compiling a function"},
          {"docs/usage.md", "Choosing a device"},
          {"docs/tuning.md", "Memory"},
          {"docs/internals/nx-layer.md", "The core, without Nx"}
        ] do
      test "of #{inspect(heading)} run" do
        assert {result, _} = Code.eval_string(Pages.example(unquote(page), unquote(heading)))
        assert is_struct(result) or result == <<5.0::float-32-little>>
      end
    end

    test "of a mesh centre a whole tensor" do
      Rexla.Case.configure(:clients, pair: [device_count: 2])
      Rexla.Case.configure(:default_client, :pair)
      {centred, _} = Code.eval_string(Pages.example("docs/sharding.md", "A first function"))
      assert Nx.to_flat_list(centred) == Enum.map(0..11, &(&1 - 5.5))
    end

    test "of a gradient reach the weights that the page gives" do
      {weights, _} = Code.eval_string(Pages.example("docs/usage.md", "Gradients"))
      assert Nx.to_number(Nx.all_close(weights, Nx.tensor([2.0, -1.0]), atol: 1.0e-4)) == 1
    end

    @tag :host_only
    test "of profiling show the kernels that the page prints" do
      example = Pages.example("docs/tuning.md", "Finding where the time goes")
      {profile, _} = Code.eval_string(example)
      assert profile.kernels |> Enum.map(& &1.ops) |> Enum.sort() == [["dot", "tanh"], ["scan"]]
    end

    test "of a serving answer batches of any size, and compile only at start" do
      Code.compile_string(Pages.example("docs/deployment.md", "A serving in a release"))
      start_supervised!(MyApp.Scorer)
      assert MyApp.Scorer.score([2, 1, 0]) == 0.5

      events = :telemetry_test.attach_event_handlers(self(), [[:rexla, :compilation]])
      on_exit(fn -> :telemetry.detach(events) end)

      scores = Task.async_stream(0..10, &MyApp.Scorer.score([0, &1, 0]), max_concurrency: 11)

      for {{:ok, score}, n} <- Enum.with_index(scores),
          do: assert_in_delta(score, 1 / (1 + :math.exp(n)), 1.0e-6)

      # Eager ops, whose key is a name, compile for each size of batch.
      {:messages, messages} = Process.info(self(), :messages)
      assert for({_, ^events, _, %{key: key}} <- messages, is_function(key), do: key) == []
    end
  end
end
