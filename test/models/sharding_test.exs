Code.require_file("support.exs", __DIR__)

defmodule Rexla.Models.ShardingTest do
  # It configures a client.
  use Rexla.Case, async: false

  import Rexla.Models
  alias Nx.Defn.Composite
  alias Rexla.Sharding

  @compile {:no_warn_undefined, [Axon, Axon.Losses, Axon.ModelState, Bumblebee]}

  @rows %{0 => [0]}

  setup do
    Nx.default_backend({Rexla.Backend, client: :host})
    %{client: mesh_client()}
  end

  defp network(:dense),
    do:
      {Axon.input("x") |> Axon.dense(48) |> Axon.layer_norm() |> Axon.gelu(), random({8, 20}, 1)}

  defp network(:convolutional) do
    {Axon.input("x")
     |> Axon.conv(16, kernel_size: 3, padding: :same)
     |> Axon.batch_norm()
     |> Axon.relu()
     |> Axon.max_pool(kernel_size: 3, strides: 2)
     |> Axon.depthwise_conv(2, kernel_size: 2)
     |> Axon.flatten()
     |> Axon.dropout(rate: 0.25, seed: 1), random({8, 7, 7, 8}, 1)}
  end

  defp network({:recurrent, unroll}) do
    {Axon.input("x")
     |> Axon.embedding(11, 8)
     |> Axon.lstm(12, recurrent_initializer: :zeros, unroll: unroll)
     |> elem(0)
     |> Axon.nx(& &1[[.., -1]]), Nx.remainder(Nx.iota({8, 5}), 11)}
  end

  defp network(:gpt2) do
    spec =
      spec(:gpt2, dropout_rate: 0.0, attention_dropout_rate: 0.0, embeddings_dropout_rate: 0.0)

    model = spec |> Bumblebee.build_model() |> Axon.nx(& &1.logits[[.., -1]])
    {model, %{"input_ids" => Nx.remainder(Nx.iota({8, 6}), 23)}}
  end

  for {name, needs} <- [
        {:dense, :axon},
        {:convolutional, :axon},
        {{:recurrent, :static}, :axon},
        {{:recurrent, :dynamic}, :axon},
        {:gpt2, :bumblebee}
      ] do
    @tag needs
    test "a data-parallel step of the #{inspect(name)} network sends its gradients about twice at most",
         %{client: client} do
      {body, x} = network(unquote(Macro.escape(name)))
      model = Axon.dense(body, 5)
      {_init, predict} = Axon.build(model, mode: :train)
      args = [params(model, x, mode: :train), x, Nx.remainder(Nx.iota({8, 1}), 5)]

      step = fn state, x, labels ->
        Nx.Defn.value_and_grad(Axon.ModelState.trainable_parameters(state), fn weights ->
          logits = predict.(Axon.ModelState.update(state, weights), x).prediction
          picked = Nx.take_along_axis(logits, labels, axis: 1)
          Nx.mean(Nx.subtract(Nx.logsumexp(logits, axes: [1], keep_axes: true), picked))
        end)
      end

      {loss, gradients} = Rexla.jit_apply(step, args, client: :host)
      flat = &Nx.concatenate(Enum.map(Composite.flatten_list([&1]), fn it -> Nx.flatten(it) end))

      for devices <- [2, 4] do
        {mesh, shardings} = {%Nx.Mesh{name: "data", shape: {devices}}, [%{}, @rows, @rows]}

        sharded =
          Rexla.shard_jit(step, mesh,
            client: client,
            input_shardings: shardings,
            precision: :highest
          )

        shards =
          args
          |> Enum.zip_with(shardings, &Sharding.split(&1, mesh, &2, client: client))
          |> Enum.zip_with(& &1)

        for {own_loss, own} <- sharded.(shards),
            do: assert_within([own_loss, flat.(own)], [loss, flat.(gradients)], 1.0e-5)

        %{transfers: transfers} = Rexla.explain(sharded, shards)

        refute Enum.any?(transfers, & &1.in_loop)
        assert Enum.sum_by(transfers, & &1.bytes) <= 2.1 * Examples.bytes(gradients)
      end
    end
  end

  @tag :bumblebee
  test "a fully sharded step sends its weights and gradients, and not its activations" do
    spec = spec(:gpt2, hidden_size: 64, vocab_size: 256, max_positions: 128)
    model = spec |> Bumblebee.build_model() |> Axon.nx(&Nx.mean(Nx.sin(&1.logits)))
    {{_init, loss}, batch} = {Axon.build(model), %{"input_ids" => Nx.template({32, 128}, :s32)}}
    state = templates(model, batch)

    for axis <- [0, -1] do
      quarter =
        &Nx.template(
          put_elem(&1.shape, Nx.axis_index(&1, axis), div(Nx.axis_size(&1, axis), 4)),
          &1.type
        )

      cut = %{axis => [0]}

      opts = [
        mesh: %Nx.Mesh{name: "data", shape: {4}},
        input_shardings: [cut, @rows],
        output_shardings: cut
      ]

      shards = List.duplicate([Composite.traverse(state, quarter), batch], 4)

      %{transfers: transfers} =
        Rexla.explain(fn state, x -> Nx.Defn.grad(state, &loss.(&1, x)) end, shards, opts)

      assert Enum.sum_by(transfers, & &1.bytes) <= 2.1 * Examples.bytes(state)
    end
  end

  @tag :bumblebee
  test "a Llama whose layers are cut in two generates the same text, with two all-reduces a layer",
       %{client: client} do
    {spec, mesh} = {spec(:llama), %Nx.Mesh{name: "model", shape: {2}}}
    model = Bumblebee.build_model(spec)
    {params, generate} = {params(model, prompt(1)), generator(model, spec, max_new_tokens: 6)}

    layers =
      for {name, _} <- params.data, name =~ ~r/(attention|ffn)\.\w+$/, into: %{} do
        {name, if(name =~ "output", do: @rows, else: %{1 => [0]})}
      end

    inputs = %{prompt(3) | "input_ids" => plain([[5, 9, 2]], :u32)}

    shards =
      for own <- Sharding.split(params, mesh, %{data: layers}, client: client), do: [own, inputs]

    sharded =
      Rexla.shard_jit(generate, mesh, client: client, input_shardings: [%{data: layers}, %{}])

    expected = Rexla.jit_apply(generate, [params, inputs], client: :host)
    Enum.each(sharded.(shards), &assert_within(&1, expected, 0))

    in_loop = Enum.filter(Rexla.explain(sharded, shards).transfers, & &1.in_loop)

    assert Enum.map(in_loop, &{&1.collective, &1.bytes}) ==
             List.duplicate({"all-reduce", 4 * 16}, 4)
  end
end
