defmodule Rexla.DocumentationTest do
  use ExUnit.Case, async: true

  @moduletag :mix

  # A module that is added here can never be taken back.
  @public [
            Mix.Tasks.Rexla.Doctor,
            Rexla,
            Rexla.Backend,
            Rexla.Buffer,
            Rexla.CheckError,
            Rexla.Client,
            Rexla.CustomCall
          ] ++
            [Rexla.CustomCall.Check, Rexla.CustomCall.CheckError, Rexla.CustomCall.Spec] ++
            [Rexla.Doctor, Rexla.Doctor.Table, Rexla.Error, Rexla.Executable, Rexla.Explanation] ++
            [Rexla.MemoryMap, Rexla.OutOfMemoryError, Rexla.Profile] ++
            [Rexla.Quantization, Rexla.Sharding, Rexla.Telemetry]

  describe "the reference" do
    test "shows the public modules and hides all others" do
      shown =
        for module <- Application.spec(:rexla, :modules), docs(module).own != :hidden, do: module

      assert Enum.sort(shown) == @public
    end

    test "has a text for each module, function and type, and a spec for each function" do
      for module <- @public do
        assert %{own: %{"en" => _}, entries: entries} = docs(module)
        {:ok, specs} = Code.Typespec.fetch_specs(module)

        for {{kind, name, arity}, _, _, doc, _} <- entries, doc != :hidden, name != :t do
          what = Exception.format_mfa(module, name, arity)

          assert is_map_key(if(is_map(doc), do: doc, else: %{}), "en"),
                 "#{what} has no documentation"

          assert kind == :type or List.keymember?(specs, {name, arity}, 0), "#{what} has no spec"
        end
      end
    end

    test "has no example that is never run" do
      tests = read("test/**/*_test.exs")

      for module <- @public,
          inspect(docs(module), limit: :infinity, printable_limit: :infinity) =~ "iex>" do
        name = module |> Module.split() |> List.last()

        assert tests =~ ~r/^ +doctest (Rexla\.)?#{name}$/m,
               "no test has `doctest #{inspect(module)}`"
      end
    end
  end

  describe "docs/options.md" do
    @shipped ~w(mix.exs {lib,mix}/** native/*/src/** native/*/build.rs)
    @everything ~w(mix.exs {.ci,bench,examples,lib,mix,native,scripts,test}/**)

    test "lists Rexla's variables, and no others" do
      # Those with TEST in their names only pass between a test and its own child process.
      names =
        &(~r/\b(REXLA_[A-Z_]*[A-Z])\b/ |> scan(&1) |> MapSet.reject(fn n -> n =~ "_TEST_" end))

      used = MapSet.delete(names.(read(@everything)), "REXLA_" <> "SIM")
      listed = names.(read(~w(docs/options.md docs/internals/variables.md)))
      assert {missing(used, listed), missing(listed, used)} == {[], []}
    end

    test "lists the other variables that the library reads" do
      read =
        scan(~r/(?:get_env|fetch_env!?|env::var|env::var_os|variable)\("(\w+)"/, read(@shipped))

      assert "CUDA_VISIBLE_DEVICES" in read
      # Rexla's own are checked above, and cargo gives some to build scripts.
      assert Enum.reject(
               missing(read, listed(~r/`(\w+)`/)),
               &(&1 =~ ~r/^(REXLA_|CARGO_|OUT_DIR)/)
             ) == []
    end

    test "lists each key of the configuration, and each option that is checked" do
      code = read("lib/**")
      keys = scan(~r/_env!?\(:rexla, :(\w+)/, code)
      options = scan(~r/(?:refuse!|choice!?|version!)\(\w+, :(\w+)/, code)
      assert "log_level" in keys and "lazy_transfers" in options

      assert missing(keys, listed(~r/^\| `:(\w+)`/m)) == []
      assert missing(options, listed(~r/`:(\w+)`/)) == []
    end
  end

  defp docs(module) do
    {:docs_v1, _, _, _, own, _, entries} = Code.fetch_docs(module)
    %{own: own, entries: entries}
  end

  defp read(patterns) do
    for pattern <- List.wrap(patterns),
        path <- Path.wildcard(pattern, match_dot: true),
        File.regular?(path),
        into: "",
        do: File.read!(path)
  end

  defp scan(regex, text), do: regex |> Regex.scan(text) |> MapSet.new(&List.last/1)
  defp listed(regex), do: scan(regex, read("docs/options.md"))
  defp missing(wanted, found), do: wanted |> MapSet.difference(found) |> Enum.sort()
end
