import { choice, noul, score, TypeSafeClient } from "@typesafe-ai/sdk";

const reply = await new TypeSafeClient({ timeout: 120_000 }).systemOne({
  state: "I was charged twice. Please give me my money back today.",
  questions: {
    refund: noul("The customer asks for a refund."),
    weather: noul("This is about the weather."),
    topic: choice("What is this about?", { payments: null, gardening: null }),
    urgency: score("How urgent is this?", ["It can wait.", "It is needed today."]),
  },
});
console.log(JSON.stringify(reply));
