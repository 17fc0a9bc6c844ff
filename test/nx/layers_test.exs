defmodule Rexla.LayersTest do
  # One test profiles a block, which records the whole VM.
  use Rexla.Case, async: false
  import Nx.Defn

  @moduletag :axon
  @compile {:no_warn_undefined, [Axon, Axon.Loop, Axon.ModelState]}

  defp model(prefix \\ "") do
    Axon.input("x")
    |> Axon.dense(64, name: prefix <> "first", use_bias: false)
    |> Axon.dense(64, name: prefix <> "second", use_bias: false)
    |> Axon.dense(32, name: prefix <> "head", activation: :tanh)
  end

  defp build(model, x \\ sample({32, 64}, :f32)) do
    {init, predict} = Axon.build(model, compiler: Rexla, seed: 1)
    {predict, [init.(x, Axon.ModelState.empty()), x]}
  end

  defn repeated(predict, state, x) do
    {x, _, _} = while({x, state, i = 0}, i < Nx.sum(x), do: {predict.(state, x), state, i + 1})
    x
  end

  @tag :tmp_dir
  test "identical layers share a kernel, and each launch has its own name", %{tmp_dir: folder} do
    {predict, args} = build(model())
    explanation = Rexla.explain(predict, args)

    assert Enum.map(explanation.kernels, &{&1.launches, &1.layers}) ==
             [{2, ~w(first second)}, {1, ~w(head tanh)}]

    assert to_string(explanation) =~ "first, second"
    assert Rexla.Kino.html(explanation) =~ ">second<"

    path = Path.join(folder, "trace.json")
    profile = Rexla.profile(predict, args, trace: path)
    names = [~w(first), ~w(head tanh), ~w(second)]
    assert profile.layers |> Enum.map(& &1.names) |> Enum.sort() == names
    assert_in_delta Enum.sum_by(profile.layers, & &1.time), profile.kernel_time, 0.01
    assert to_string(profile) =~ ~r/% +1  second$/m
    assert Rexla.Kino.html(profile) =~ ">second<"

    %{"traceEvents" => events} = JSON.decode!(File.read!(path))
    slices = for %{"ph" => "X", "name" => name} <- events, do: hd(String.split(name, " ("))
    assert slices == ["first", "second", "head, tanh"]
  end

  test "models that differ only in their names have one program" do
    [one, other] = for prefix <- ["a.", "b."], do: build(model(prefix))
    graphs = fn {predict, args} -> Rexla.Jit.trace(predict, args, []) end
    assert graphs.(one) == graphs.(other)

    {predict, args} = other
    compiled = Rexla.compile(predict, args)
    assert List.last(Rexla.explain(compiled, args).kernels).layers == ["b.head", "tanh"]
  end

  test "a layer is named inside a loop, and by its kind if its weights are not arguments" do
    {predict, [state, x]} = build(Axon.dense(Axon.input("x"), 64, name: "step"))
    layers = &Enum.flat_map(Rexla.explain(&1, &2).kernels, fn kernel -> kernel.layers end)
    assert layers.(&repeated(predict, &1, &2), [state, x]) == ["step"]

    state = Nx.backend_copy(state, Nx.BinaryBackend)
    assert layers.(&predict.(state, &1), [x]) == ["dense"]
  end

  test "a block sees the steps of an Axon.Loop, with the gradient of each layer" do
    data = List.duplicate({sample({32, 64}, :f32), sample({32, 32}, :f32)}, 3)
    loop = Axon.Loop.trainer(model(), :mean_squared_error, :sgd, log: 0)
    train = fn -> Axon.Loop.run(loop, data, Axon.ModelState.empty(), compiler: Rexla) end
    assert {%{__struct__: Axon.ModelState}, profile} = Rexla.profile_block(train)

    products = for %{ops: ops} = kernel <- profile.kernels, "dot" in ops, do: kernel
    assert Enum.sum_by(products, & &1.runs) == 3 * 8
    assert Enum.all?(products, &(&1.layers != []))
  end

  test "a recurrent model trains under checks" do
    model = Axon.input("x") |> Axon.lstm(2) |> elem(0) |> Axon.flatten() |> Axon.dense(1)
    {predict, args} = build(model, sample({2, 3, 2}, :f32))
    gradient = &Nx.Defn.grad(&1, fn state -> Nx.sum(predict.(state, &2)) end)
    found = Rexla.jit_apply(gradient, args, checks: [:nan, :bounds])
    kernel = & &1.data["lstm_0"]["input_kernel"]["wii"]
    expected = Rexla.jit_apply(gradient, args)
    assert Nx.to_number(Nx.all_close(kernel.(found), kernel.(expected), atol: 1.0e-6)) == 1
  end

  test "a check names the layer, and what it comes after" do
    {predict, [state, x]} = build(Axon.input("x") |> Axon.dense(2, name: "head") |> Axon.exp())
    huge = update_in(state.data["head"]["bias"], &Nx.add(&1, 100))
    error = catch_error(Rexla.jit_apply(predict, [huge, x], checks: [:nan]))
    assert %Rexla.CheckError{op: :exp, layer: "exp"} = error
    assert error.message =~ "layer: exp, after head"

    ids = plain([[1, 9]])
    {predict, args} = build(Axon.embedding(Axon.input("x"), 9, 4, name: "words"), ids)
    error = catch_error(Rexla.jit_apply(predict, args, checks: [:bounds]))
    assert %Rexla.CheckError{layer: "words", value: 9} = error
  end
end
