defmodule Rexla.CodeReplacementTest do
  # Replacing code makes every function in the VM trace again, so nothing may run beside these.
  use Rexla.Case, async: false
  import ExUnit.CaptureLog
  alias Rexla.CodeReplacementTest.{Block, Model}

  defmodule Block do
    defstruct []
  end

  setup do
    [helper, other] =
      for _ <- 1..2, do: Module.concat(Model, "M#{System.unique_integer([:positive])}")

    %{helper: helper, other: other}
  end

  defp define(code) do
    {modules, _warnings} = Code.with_diagnostics(fn -> Code.compile_string(code) end)
    modules
  end

  # Defines `module.f/1` as a product with `factor`, and returns its object code.
  defp scale(module, factor) do
    [{^module, beam}] =
      define("""
      defmodule #{inspect(module)} do
        def f(x), do: Nx.multiply(x, #{inspect(factor)})
      end
      """)

    beam
  end

  defp unload(module) do
    :code.purge(module)
    :code.delete(module)
    :code.purge(module)
  end

  # Leaves the module to be loaded on demand, as Mix does.
  defp scale_on_disk(module, factor, folder) do
    File.write!(Path.join(folder, "#{module}.beam"), scale(module, factor))
    unload(module)
  end

  defp add_path(folder) do
    Code.append_path(folder)
    on_exit(fn -> Code.delete_path(folder) end)
  end

  # A compiled function that calls `module` and reports each time that it is traced.
  defp caller(module) do
    test = self()

    Rexla.jit(fn x ->
      send(test, :traced)
      module.f(x)
    end)
  end

  defp traces(count \\ 0) do
    receive do
      :traced -> traces(count + 1)
    after
      0 -> count
    end
  end

  defp at_one(fun), do: Nx.to_number(fun.(1))

  test "a captured function follows its module", %{helper: helper} do
    for factor <- [2, 3, 2] do
      scale(helper, factor)
      fun = Rexla.jit(Function.capture(helper, :f, 1))
      assert {at_one(fun), at_one(fun)} == {factor, factor}
    end
  end

  test "a defn follows a helper, in every process", %{helper: helper, other: model} do
    Nx.Defn.default_options(compiler: Rexla)

    define("""
    defmodule #{inspect(model)} do
      import Nx.Defn
      deftransformp call(x), do: #{inspect(helper)}.f(x)
      defn f(x), do: Nx.add(call(x), 10)
    end
    """)

    fun = Rexla.jit(Function.capture(model, :f, 1))
    agent = start_supervised!({Agent, fn -> nil end})

    for factor <- 2..4 do
      scale(helper, factor)
      assert Agent.get(agent, fn _ -> at_one(fun) end) == factor + 10
      assert Nx.to_number(model.f(1)) == factor + 10
    end
  end

  test "eager ops that take a function follow it", %{helper: helper} do
    step = fn x, acc -> Nx.add(helper.f(x), acc) end
    x = Nx.tensor([1, 2, 3])

    for factor <- [2, 3] do
      scale(helper, factor)
      assert Nx.to_number(Nx.reduce(x, 0, step)) == 6 * factor
      assert Nx.to_list(Nx.window_reduce(x, 0, {2}, step)) == [3 * factor, 5 * factor]
      block = Nx.block(%Block{}, [x], Nx.to_template(x), fn _block, x -> helper.f(x) end)
      assert Nx.to_list(block) == [factor, 2 * factor, 3 * factor]
    end
  end

  test "a module is deleted and defined again", %{helper: helper} do
    fun = caller(helper)

    for factor <- [2, 3] do
      scale(helper, factor)
      assert at_one(fun) == factor
      unload(helper)
    end

    assert_raise UndefinedFunctionError, fn -> fun.(1) end
  end

  @tag :tmp_dir
  test "a module is compiled to disk, and first loaded while tracing", context do
    %{helper: helper, tmp_dir: folder} = context
    add_path(folder)
    fun = caller(helper)

    for factor <- 2..4 do
      scale_on_disk(helper, factor, folder)
      assert at_one(fun) == factor
    end
  end

  test "a hot upgrade, and a module with an on_load function", %{helper: helper} do
    [second, _first] = for factor <- [3, 2], do: scale(helper, factor)
    fun = caller(helper)
    assert at_one(fun) == 2
    :code.purge(helper)
    :ok = :code.atomic_load([{helper, ~c"upgrade", second}])
    assert at_one(fun) == 3

    # The old code still answers while that function runs.
    Process.register(self(), __MODULE__)
    :persistent_term.put(helper, fun)
    on_exit(fn -> :persistent_term.erase(helper) end)

    define("""
    defmodule #{inspect(helper)} do
      @on_load :load
      def f(x), do: Nx.multiply(x, 4)

      def load do
        send(#{inspect(__MODULE__)}, {:loading, :persistent_term.get(__MODULE__).(1)})
        :ok
      end
    end
    """)

    assert_received {:loading, _}
    assert at_one(fun) == 4
  end

  test "a module is both defined and replaced during one trace", %{helper: helper} do
    fun =
      Rexla.jit(fn x ->
        if Code.ensure_loaded?(helper) do
          helper.f(x)
        else
          scale(helper, 2)
          tap(helper.f(x), fn _ -> scale(helper, 3) end)
        end
      end)

    assert {at_one(fun), at_one(fun)} == {2, 3}
  end

  @tag :tmp_dir
  test "a protocol gains an implementation, consolidated or not", context do
    %{helper: protocol, tmp_dir: folder} = context
    add_path(folder)

    [{^protocol, beam}] =
      define("""
      defprotocol #{inspect(protocol)} do
        @compile :debug_info
        @fallback_to_any true
        def factor(term)
      end
      """)

    File.write!(Path.join(folder, "#{protocol}.beam"), beam)

    implement = fn type, factor ->
      define("""
      defimpl #{inspect(protocol)}, for: #{inspect(type)} do
        def factor(_term), do: #{inspect(factor)}
      end
      """)
    end

    consolidate = fn types ->
      unload(protocol)
      {:ok, beam} = Protocol.consolidate(protocol, types)
      {:module, _} = :code.load_binary(protocol, ~c"consolidated", beam)
    end

    fun = Rexla.jit(&Nx.multiply(&1, protocol.factor(:atom) + protocol.factor([])))
    implement.(Any, 1)
    assert at_one(fun) == 2
    implement.(Atom, 10)
    assert at_one(fun) == 11
    implement.(List, 100)
    consolidate.([Any, Atom])
    assert at_one(fun) == 11
    consolidate.([Any, Atom, List])
    assert at_one(fun) == 110
  end

  @tag :tmp_dir
  test "new modules, evaluated code and the same code again need no trace", context do
    %{helper: helper, other: other, tmp_dir: folder} = context
    add_path(folder)
    scale_on_disk(other, 5, folder)
    beam = scale(helper, 2)
    fun = caller(helper)
    assert {at_one(fun), traces()} == {2, 1}

    for load <- [
          fn -> {:module, _} = Code.ensure_loaded(other) end,
          fn -> scale(Module.concat(other, New), 7) end,
          fn -> Code.eval_string("1 + 1") end,
          fn -> {:module, _} = :code.load_binary(helper, ~c"again", beam) end
        ] do
      load.()
      assert {at_one(fun), traces()} == {2, 0}
    end
  end

  test "each replacement costs one trace, warns of nothing and leaves nothing", context do
    %{helper: helper, other: other} = context
    configure(:check_recompilation, 3)
    scale(helper, 2)
    fun = caller(helper)

    {sizes, log} =
      with_log(fn ->
        for factor <- 1..6 do
          scale(other, factor)
          assert {at_one(fun), at_one(fun), traces()} == {2, 2, 1}
          Nx.reduce(Nx.tensor([1, 2]), 0, &Nx.add/2)

          for table <- [:rexla_jit, :rexla_eager, :rexla_recompilations],
              do: :ets.info(table, :size)
        end
      end)

    refute log =~ "Rexla has compiled"
    assert [_] = sizes |> tl() |> Enum.uniq()
  end

  test "cached? follows the code, and the result of compile/3 keeps its own", %{helper: helper} do
    scale(helper, 2)
    fun = Function.capture(helper, :f, 1)
    compiled = Rexla.compile(fun, [1])
    assert Rexla.cached?(fun, [1])
    scale(helper, 3)
    refute Rexla.cached?(fun, [1])
    assert {at_one(compiled), at_one(Rexla.compile(fun, [1]))} == {2, 3}
  end
end
