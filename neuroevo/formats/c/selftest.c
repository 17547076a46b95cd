/* Written by neuroevo: replays recorded inputs, and compares each step with what the policy gave.
 *
 *     cc ${stem}.c ${stem}_test.c -o ${stem}_test && ./${stem}_test
 *
 * To call ${name}_self_test from a program of your own, compile with -ffreestanding or -D${NAME}_NO_MAIN. */
#include "${stem}.h"

#define STEPS ${steps}
#define LABELLED ${labelled} /* steps whose right class is known */
#define TOLERANCE ${tolerance} /* of an output, against its size or 1 */

${rom}

/* Floats stand as their bits. */
${tables}

static int32_t right; /* of the labelled steps */

static float number(uint32_t bits)
{
    union { float number; uint32_t bits; } word;
    word.bits = bits;
    return word.number;
}

static int agrees(float found, float wanted)
{
    float size = wanted < 0.0f ? -wanted : wanted, limit = TOLERANCE * (size > 1.0f ? size : 1.0f);
    if (found == wanted || (found != found && wanted != wanted)) return 1;
    return found - wanted <= limit && wanted - found <= limit;
}

/* The number of steps that differ. `step` is ${name}_step, or a function that calls it, as to time it. */
int ${name}_self_test(${result} (*step)(${name}_state *, const float *, float *))
{
    static ${name}_state state;
    static float input[${NAME}_INPUTS], output[${NAME}_OUTPUTS];
    int differences = 0;
    right = 0;
    for (int32_t t = 0; t < STEPS; t++) {
        if (resets[t]) ${name}_reset(&state);
        for (int32_t i = 0; i < ${NAME}_INPUTS; i++) input[i] = number(inputs[t * ${NAME}_INPUTS + i]);
        int32_t result = step(&state, input, output);
        int same = result == results[t];
        right += labels[t] >= 0 && result == labels[t];
        for (int32_t i = 0; i < ${NAME}_OUTPUTS; i++) same &= agrees(output[i], number(outputs[t * ${NAME}_OUTPUTS + i]));
        differences += !same;
    }
    return differences;
}

#if __STDC_HOSTED__ && !defined(${NAME}_NO_MAIN)
#include <stdio.h>

int main(void)
{
    int differences = ${name}_self_test(${name}_step);
    printf("%d of %ld steps differ from the policy\n", differences, (long)STEPS);
#if LABELLED
    printf("accuracy %.4f: %ld of %ld answers are right\n", (double)right / LABELLED, (long)right, (long)LABELLED);
#endif
    return differences != 0;
}
#endif
