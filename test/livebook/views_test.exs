defmodule Rexla.ViewsTest do
  use ExUnit.Case, async: true
  alias Rexla.{Client, Doctor}

  @compile {:no_warn_undefined, [Kino.Render, Kino.Test]}

  @odd ~s(<script>alert\("x'\)</script> & ) <> <<255>>
  @escaped "&lt;script&gt;alert(&quot;x&#39;)&lt;/script&gt; &amp; \uFFFD"

  setup_all do
    x = Nx.iota({8, 8}, type: :f32)

    %{
      doctor: Doctor.table(Doctor.report(client: :host)),
      explanation: Rexla.explain(&Nx.exp/1, [x]),
      memory: Client.memory_map(),
      profile: Rexla.profile(&Nx.exp/1, [x], runs: 1)
    }
  end

  test "the doctor's table has the verdict, the facts and each remedy", %{doctor: doctor} do
    assert Rexla.Kino.html(doctor) =~ ~s(<p class="verdict passed">The client :host works.</p>)
    assert inspect(doctor) =~ ~r/^#Rexla.Doctor.Table<\n  Rexla .*\n  CPU /

    report = Doctor.report(client: :gpu)
    html = Rexla.Kino.html(Doctor.table(report))

    assert html =~ ~s(<p class="verdict failed">) and
             html =~ "<th>CPU</th><td>#{report.cpu.simd} "

    assert html =~ "<th>Remedy</th><td>correct it in the configuration or the environment</td>"
  end

  test "every view escapes text and attributes, and gives valid UTF-8", context do
    odd_kernels =
      &for(kernel <- &1, do: %{kernel | ops: [@odd], layers: [@odd], text: @odd, skeleton: @odd})

    for value <- [
          put_in(context.doctor.report.environment, %{"LD_LIBRARY_PATH" => @odd}).doctor,
          put_in(context.memory.client.description, @odd).memory,
          update_in(context.explanation.kernels, odd_kernels).explanation,
          update_in(context.profile.kernels, odd_kernels).profile
        ] do
      html = Rexla.Kino.html(value)
      assert String.valid?(html) and html =~ @escaped
      refute html =~ "<script" or html =~ ~s("x')
    end
  end

  test "a function with no kernel, and a device with no memory, still have a page", context do
    x = Nx.iota({2})
    assert Rexla.Kino.html(Rexla.explain(& &1, [x])) =~ "<b>0</b><span>kernels</span>"
    assert Rexla.Kino.html(Rexla.profile(& &1, [x])) =~ "<b>0</b><span>launches</span>"
    assert Rexla.Kino.html(%{context.memory | regions: [], reserved: 0}) =~ "holds no memory"
  end

  test "a timeline has a bounded number of marks, each where its launches are", %{
    profile: profile
  } do
    marks = fn spans ->
      origins = Enum.flat_map(spans, fn _ -> profile.origins end)
      html = Rexla.Kino.html(%{profile | spans: spans, origins: origins})
      Regex.scan(~r/left:(.*?);width:(.*?)"/, html, capture: :all_but_first)
    end

    assert marks.([{0, 10.0, 5.0}, {0, 20.0, 10.0}]) == [
             ["0.00%", "25.00%"],
             ["50.00%", "50.00%"]
           ]

    assert length(marks.(for start <- 0..9999, do: {0, start / 1, 1.0})) == 600
  end

  @tag skip: not Code.ensure_loaded?(Kino.Render) and "Kino is absent"
  test "Kino is given each page", context do
    {:ok, _} = Application.ensure_all_started(:kino)

    for name <- [:doctor, :explanation, :memory, :profile] do
      assert %{type: :js, js_view: view} = Kino.Render.to_livebook(context[name])
      assert Kino.Test.connect(view, nil, 10_000) == Rexla.Kino.html(context[name])
    end
  end
end
